"""Iluvatar's GPUs. Their fused_rms_norm_ext reads only the first two axes, and is never called."""

from __future__ import annotations

from .._entry import NARROW, STAND_IN, Vendor
from .._paddle_rms_norm import cuda_limits, fused_rms_norm

VENDOR = Vendor("iluvatar_gpu", "Iluvatar", [fused_rms_norm(NARROW, cuda_limits(knows_shared_memory=False))], STAND_IN)
