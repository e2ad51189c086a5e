"""The rows for Paddle's own layers. Its batch norms are in `nn/stock_batch_norm.py`."""

from normdispatch.models.libraries.library import Library
from normdispatch.models.norms.paddle_norms import GROUP_NORM, INSTANCE_NORM, LAYER_NORM

_NORMS = {"LayerNorm": LAYER_NORM, "GroupNorm": GROUP_NORM} | {f"InstanceNorm{it}D": INSTANCE_NORM for it in "123"}

LIBRARY = Library("paddle", (), {f"paddle.nn.layer.norm.{name}": row for name, row in _NORMS.items()})
