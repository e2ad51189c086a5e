"""MetaX's GPUs, which run Paddle's CUDA kernels recompiled."""

from __future__ import annotations

from .. import _softmax
from .._attention import MASKS, SHAPES, flash_attn
from .._batch_norm import batch_norm
from .._entry import FLOAT16, FLOAT32, NARROW, STAND_IN, Vendor
from .._paddle_rms_norm import cuda_limits, fused_rms_norm
from .gpu import CUDNN_LIMITS, FLASH_LIMITS, LARGE_BATCH, NORMS, SMALL_EPSILON

_FLASH = flash_attn([*SHAPES, *MASKS], FLASH_LIMITS)

VENDOR = Vendor(
    "metax_gpu",
    "MetaX",
    [
        fused_rms_norm(NARROW, cuda_limits(knows_shared_memory=False)),
        _softmax.fused_softmax_mask([FLOAT32, FLOAT16], _softmax.CUDA_LIMITS),
        *batch_norm(
            [FLOAT32, FLOAT16],
            [*CUDNN_LIMITS, SMALL_EPSILON],
            statistics_limits=[LARGE_BATCH],
            has_sums=True,
        ),
        _FLASH.entry(),
        _FLASH.entry_for_float_masks(),
    ],
    STAND_IN,
    stock=NORMS,
)
