"""Paddle's fused softmaxes, with our meaning for a row that sees no key.

They have no backward here: the fused one would turn such a row's NaN into a NaN gradient.
"""

from __future__ import annotations

from collections.abc import Sequence

import paddle
from paddle import Tensor

from ._entry import FLOAT32, NARROW, Entry
from ._layout import aligned
from ._limits import Limit, first_input, needs_kernel, overflows_32_bits

_MOST_BLOCKS = 65_535

_RANK = Limit("scores must be [batch, heads, queries, keys]", lambda call, system: len(first_input(call).shape) != 4)
_SCALE = Limit(
    "it takes no scale, and scaling half-precision scores first would round them",
    lambda call, system: call.dtype != FLOAT32 and call.options["scale"] != 1,
)
_GRID = [
    Limit(
        "queries must be a multiple of 4, and of 8 up to 128 keys",
        lambda call, system: first_input(call).shape[2] % (8 if first_input(call).shape[3] <= 128 else 4),
    ),
    Limit(
        f"batch and heads must be at most {_MOST_BLOCKS:,}",
        lambda call, system: max(first_input(call).shape[:2]) > _MOST_BLOCKS,
    ),
    overflows_32_bits("offsets"),
]

CUDA_LIMITS = [
    Limit("it needs 32 to 8,191 keys", lambda call, system: not 32 <= first_input(call).shape[3] < 8192),
    Limit(
        "keys must be a multiple of 4, or it writes past each row", lambda call, system: first_input(call).shape[3] % 4
    ),
    *_GRID,
]


def _with_mask(scores: Tensor, mask: Tensor, scale: float) -> Tensor:
    scores = scores if scale == 1 else scores * scale
    batch, _, queries, keys = scores.shape
    whole = mask if mask.shape == [batch, 1, queries, keys] else mask.expand([batch, 1, queries, keys]).contiguous()
    weights = paddle.incubate.softmax_mask_fuse(aligned(scores), aligned(whole))
    mask_means = _row_means(mask)
    mask_means = mask_means if mask.dtype == scores.dtype else mask_means.astype(scores.dtype)
    return _zero_empty_rows(weights, _row_means(scores) + mask_means)


def _causal(scores: Tensor, mask: None, scale: float, causal: bool) -> Tensor:
    scores = scores if scale == 1 else scores * scale
    weights = paddle.incubate.softmax_mask_fuse_upper_triangle(aligned(scores))
    return _zero_empty_rows(weights, _row_means(paddle.tril(scores)))


def _row_means(values: Tensor) -> Tensor:
    """Take the mean, because a sum would overflow float16."""
    return values.mean(-1, keepdim=True)


def _zero_empty_rows(weights: Tensor, row_means: Tensor) -> Tensor:
    """Turn the NaN from a row of -inf into 0. A row that held NaN or +inf must stay NaN, and its mean shows which."""
    powers = row_means.exp()
    floor = powers - powers  # This is NaN if the row must stay NaN, and 0 if it is empty. Other rows ignore it.
    return _where_nan(weights, floor) if weights.place.is_xpu_place() else paddle.fmax(weights, floor)


def _where_nan(weights: Tensor, floor: Tensor) -> Tensor:
    """Do what fmax does in three passes, since XPU is not known to have it."""
    return paddle.where(weights.isnan(), floor.expand(weights.shape), weights)


def fused_softmax_mask(dtypes: Sequence[str], limits: Sequence[Limit] = ()) -> Entry:
    mask_limits = [
        Limit("the heads must share the mask", lambda call, system: call.inputs["mask"].shape[1] != 1),
        Limit(
            "it leaves its output unwritten unless the mask is float32 or has the scores' dtype",
            lambda call, system: call.inputs["mask"].dtype not in (FLOAT32, call.dtype),
        ),
    ]
    return Entry(
        "masked_softmax",
        "softmax_mask_fuse",
        lambda: _with_mask,
        dtypes=dtypes,
        has_gradient=False,
        features=["mixed_dtypes"],
        limits=[_RANK, *mask_limits, _SCALE, *limits, needs_kernel(lambda: "fused_softmax_mask")],
    )


CAUSAL = Entry(
    "masked_softmax",
    "softmax_mask_fuse_upper_triangle",
    lambda: _causal,
    dtypes=NARROW,
    has_gradient=False,
    features=["no_mask", "causal"],
    limits=[
        Limit("it serves causal calls without a mask", lambda call, system: call.features != {"no_mask", "causal"}),
        _RANK,
        Limit("it needs as many queries as keys", lambda call, system: len(set(first_input(call).shape[2:])) > 1),
        Limit("it needs 32 to 16,384 keys", lambda call, system: not 32 <= first_input(call).shape[3] <= 16_384),
        _SCALE,
        *_GRID,
        needs_kernel(lambda: "fused_softmax_mask_upper_triangle"),
    ],
)
