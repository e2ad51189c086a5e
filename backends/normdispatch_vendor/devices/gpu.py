"""NVIDIA's and AMD's GPUs, which Paddle both calls "gpu"."""

from __future__ import annotations

import math
from dataclasses import replace

import normdispatch as nd

from .. import _softmax
from .._attention import MASKS, SHAPES, dim_of, dim_up_to, flash_attn, needs_whole_mask
from .._batch_norm import batch_norm
from .._entry import FLOAT16, FLOAT32, NARROW, SIGNATURES, Vendor
from .._limits import Limit, first_input, never, rank_of
from .._norms import group_norm, layer_norm
from .._paddle_rms_norm import FUNCTIONAL, cuda_limits, fused_rms_norm

_RAW_SQUARES = "Paddle's own kernel sums raw squares, which a large mean ruins"
_FIRST_BATCH_WITHOUT_CUDNN = {2: 10_240, 3: 880_801}  # by rank


def _batch(call: nd.Call) -> int:
    return first_input(call).shape[0]


def _plane(call: nd.Call) -> tuple[int, ...]:
    shape = first_input(call).shape
    return shape[1:-1] if call.options["channels_last"] else shape[2:]


def _matrices(call: nd.Call) -> int:
    return math.prod(first_input(call).shape[:2])


# Paddle picks the library's per-activation mode from the plane's first two axes alone.
_THIN_VOLUME = Limit(
    "in a volume of 1 x 1 x n it treats each position as a channel",
    lambda call, system: _plane(call)[:2] == (1, 1) and math.prod(_plane(call)) > 1,
)
# Paddle steers only rank 2 and sequences away from cuDNN's limits on the batch.
_CUDNN_BATCH = Limit(
    "from a batch of 65,535, cuDNN may reject ranks 4 and 5, and a length of 1",
    lambda call, system: _batch(call) >= 65_535 and (rank_of(call) > 3 or _plane(call) == (1,)),
)
CUDNN_LIMITS = [_THIN_VOLUME, _CUDNN_BATCH]
LARGE_BATCH = Limit(
    f"from a batch of 10,240 at rank 2, or 880,801 at rank 3, {_RAW_SQUARES}",
    lambda call, system: _batch(call) >= _FIRST_BATCH_WITHOUT_CUDNN.get(rank_of(call), math.inf),
)
SMALL_EPSILON = Limit(
    "an epsilon below 1e-5 may silently become 1e-5", lambda call, system: call.options.get("epsilon", math.inf) < 1e-5
)

_CAUSAL_LIMITS = [
    # A warp then takes two matrices, and tests for the second by counting rows.
    Limit(
        "up to 128 keys, batch x heads must be even, or it writes past its output",
        lambda call, system: first_input(call).shape[3] <= 128 and _matrices(call) % 2,
    ),
    Limit("batch x heads must be below 262,140 to fit its grid", lambda call, system: _matrices(call) >= 262_140),
]

_GROUP_NORM_LIMITS = [
    Limit("the batch must be at most 65,535 to fit its grid", lambda call, system: _batch(call) > 65_535),
    Limit(
        "with channels last, its backward divides by the weight",
        lambda call, system: call.needs_grad and call.options["channels_last"],
    ),
]
# Both sum raw squares in float32, which a large mean ruins in any dtype.
NORMS = [layer_norm(centre_first=True), group_norm(NARROW, _GROUP_NORM_LIMITS, centre_first=True)]

FLASH_LIMITS = [
    dim_up_to(256),
    Limit("batch and heads must be at most 65,535", lambda call, system: max(first_input(call).shape[::2]) > 65_535),
]
_BEFORE_AMPERE = Limit(
    "it needs compute capability 8.0", lambda call, system: system.capability(call.device_id) < (8, 0)
)
_WIDE_BACKWARD = Limit(
    "past a dim of 192, its backward needs compute capability 8.0, or 9.0 and later",
    lambda call, system: call.needs_grad and dim_of(call) > 192 and (8, 0) < system.capability(call.device_id) < (9, 0),
)
_VERSION_3 = Limit(
    "with FLAGS_flash_attn_version=3 and a dim of 64, 128 or 256, it raises on capability 8.0, and for a mask on 9.0",
    lambda call, system: (
        system.flag("FLAGS_flash_attn_version") == 3
        and dim_of(call) in (64, 128, 256)
        and system.capability(call.device_id) in [(8, 0), *[(9, 0)] * needs_whole_mask(call)]
    ),
)
_FLASH = flash_attn([*SHAPES, *MASKS], [_BEFORE_AMPERE, _VERSION_3, *FLASH_LIMITS], backward=[_WIDE_BACKWARD])

CUDA = Vendor(
    "gpu",
    "NVIDIA (CUDA)",
    [
        FUNCTIONAL,
        fused_rms_norm(NARROW, cuda_limits(knows_shared_memory=True)),
        _softmax.fused_softmax_mask([FLOAT32, FLOAT16], _softmax.CUDA_LIMITS),
        replace(_softmax.CAUSAL, limits=[*_softmax.CAUSAL.limits, *_CAUSAL_LIMITS]),
        # Float64 is left out because the kernel's epsilon is a float32.
        *batch_norm(NARROW, CUDNN_LIMITS, statistics_limits=[LARGE_BATCH], has_sums=True),
        _FLASH.entry(),
        _FLASH.entry_for_float_masks(),
    ],
    SIGNATURES,
    stock=NORMS,
)

ROCM = Vendor(
    "gpu",
    "AMD and Hygon (ROCm)",
    [
        fused_rms_norm([FLOAT32, FLOAT16], cuda_limits(knows_shared_memory=False)),
        _softmax.fused_softmax_mask([FLOAT32, FLOAT16], _softmax.CUDA_LIMITS),
        *batch_norm(
            NARROW,
            [_THIN_VOLUME, SMALL_EPSILON],
            statistics_limits=[never(f"{_RAW_SQUARES}, and MIOpen is given the momentum reversed")],
            has_sums=True,
        ),
        # The library behind it is closed, so nothing shows what it does with a mask.
        flash_attn(SHAPES, FLASH_LIMITS).entry(),
    ],
    SIGNATURES,
    is_rocm=True,
    stock=NORMS,
)
