"""Route the layers of an existing model through normdispatch. docs/internals/architecture.md has the design."""

from normdispatch.models import migration  # noqa: F401
