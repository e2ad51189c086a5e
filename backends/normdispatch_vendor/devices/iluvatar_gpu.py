"""Iluvatar's GPUs. Their fused_rms_norm_ext reads only the first two axes, and is never called."""

from __future__ import annotations

from .._attention import MASKS, SHAPES, flash_attn
from .._batch_norm import batch_norm
from .._entry import FLOAT16, FLOAT32, NARROW, STAND_IN, Vendor
from .._paddle_rms_norm import cuda_limits, fused_rms_norm
from .gpu import CUDNN_LIMITS, FLASH_LIMITS, LARGE_BATCH, NORMS, SMALL_EPSILON

_FLASH = flash_attn([*SHAPES, *MASKS], FLASH_LIMITS)

VENDOR = Vendor(
    "iluvatar_gpu",
    "Iluvatar",
    [
        fused_rms_norm(NARROW, cuda_limits(knows_shared_memory=False)),
        *batch_norm([FLOAT32, FLOAT16], [*CUDNN_LIMITS, SMALL_EPSILON], statistics_limits=[LARGE_BATCH], has_sums=True),
        _FLASH.entry(),
        _FLASH.entry_for_float_masks(),
    ],
    STAND_IN,
    stock=NORMS,
)
