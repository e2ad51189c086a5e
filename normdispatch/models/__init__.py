"""Route the layers of an existing model through normdispatch."""

from normdispatch.models import released_names  # noqa: F401
from normdispatch.models.patching import patch
from normdispatch.models.register import register_layer_norm, register_rms_norm
from normdispatch.models.summary import Patch

__all__ = ["Patch", "patch", "register_layer_norm", "register_rms_norm"]
