"""Intel's Gaudi."""

from __future__ import annotations

from paddle import Tensor

from .._attention import MASKS, Attention, dim_up_to
from .._entry import NARROW, STAND_IN, Vendor
from .._limits import UNTESTED_SIZE, ignored, needs_kernel
from .._paddle_rms_norm import fused_rms_norm
from .._system import operator

# Later plug-ins do add the residual, but nothing tells them from the earlier ones.
_NORM = fused_rms_norm(NARROW, [ignored("bias"), ignored("residual"), UNTESTED_SIZE], has_gradient=False, rank=3)

_KERNEL = "fused_dot_product_attention"


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    kinds = "causal" if causal else "none", "none" if mask is None else "post_scale_bias"
    return operator(_KERNEL)(query, key, value, mask, None, None, scale, 0.0, False, *kinds)[0]


_ATTENTION = Attention(
    _KERNEL,
    lambda: _attend,
    ["unequal_lengths", *MASKS],
    limits=[dim_up_to(256), needs_kernel(lambda: _KERNEL)],
    has_gradient=False,
    has_scale=True,
)

VENDOR = Vendor("intel_hpu", "Intel Gaudi", [_NORM, _ATTENTION.entry()], STAND_IN)
