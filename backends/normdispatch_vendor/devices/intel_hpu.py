"""Intel's Gaudi."""

from __future__ import annotations

from .._entry import NARROW, STAND_IN, Vendor
from .._limits import UNTESTED_SIZE, ignored
from .._paddle_rms_norm import fused_rms_norm

# Later plug-ins do add the residual, but nothing tells them from the earlier ones.
_NORM = fused_rms_norm(NARROW, [ignored("bias"), ignored("residual"), UNTESTED_SIZE], has_gradient=False, rank=3)

VENDOR = Vendor("intel_hpu", "Intel Gaudi", [_NORM], STAND_IN)
