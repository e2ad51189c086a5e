"""NVIDIA's and AMD's GPUs, which Paddle both calls "gpu"."""

from __future__ import annotations

from .. import _softmax
from .._batch_norm import batch_norm
from .._entry import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, NARROW, SIGNATURES, Entry, Vendor
from .._limits import Limit, first_input, needs_kernel
from .._paddle_rms_norm import cuda_limits, fused_rms_norm, load_functional

_RAW_SQUARES = "Paddle's own kernel sums raw squares, which a large mean ruins"
_FIRST_BATCH_WITHOUT_CUDNN = {2: 10_240, 3: 880_801}  # by rank

LARGE_BATCH = Limit(
    f"from a batch of 10,240 at rank 2, or 880,801 at rank 3, {_RAW_SQUARES}",
    lambda call, system: (
        first_input(call).shape[0] >= _FIRST_BATCH_WITHOUT_CUDNN.get(len(first_input(call).shape), float("inf"))
    ),
)
_WITHOUT_MIOPEN = Limit(
    f"unless FLAGS_batch_norm_use_miopen is set, {_RAW_SQUARES}",
    lambda call, system: not system.flag("FLAGS_batch_norm_use_miopen"),
)

CUDA = Vendor(
    "gpu",
    "NVIDIA (CUDA)",
    [
        Entry(
            "rms_norm",
            "F.rms_norm",
            load_functional,
            dtypes=NARROW,
            features=["no_weight"],
            limits=[needs_kernel(lambda: "rms_norm"), needs_kernel(lambda: "rms_norm", in_backward=True)],
        ),
        fused_rms_norm(NARROW, cuda_limits(knows_shared_memory=True)),
        _softmax.fused_softmax_mask([FLOAT32, FLOAT16], _softmax.CUDA_LIMITS),
        _softmax.CAUSAL,
        *batch_norm([FLOAT32, FLOAT64, FLOAT16, BFLOAT16], statistics_limits=[LARGE_BATCH], has_sums=True),
    ],
    SIGNATURES,
)

ROCM = Vendor(
    "gpu",
    "AMD and Hygon (ROCm)",
    [
        fused_rms_norm([FLOAT32, FLOAT16], cuda_limits(knows_shared_memory=False)),
        _softmax.fused_softmax_mask([FLOAT32, FLOAT16], _softmax.CUDA_LIMITS),
        *batch_norm(NARROW, statistics_limits=[_WITHOUT_MIOPEN], has_sums=True),
    ],
    SIGNATURES,
    is_rocm=True,
)
