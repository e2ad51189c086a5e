"""A plugin whose import fails."""

import a_driver_that_is_missing  # noqa: F401
