"""MetaX's GPUs, which run Paddle's CUDA kernels recompiled."""

from __future__ import annotations

from .. import _softmax
from .._batch_norm import batch_norm
from .._entry import FLOAT16, FLOAT32, NARROW, STAND_IN, Vendor
from .._paddle_rms_norm import cuda_limits, fused_rms_norm
from .gpu import CUDNN_LIMITS, LARGE_BATCH, SMALL_EPSILON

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
    ],
    STAND_IN,
)
