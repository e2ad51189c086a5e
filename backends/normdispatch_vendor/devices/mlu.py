"""Cambricon's MLU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._attention import dim_up_to, flash_attn
from .._batch_norm import batch_norm
from .._entry import FLOAT16, FLOAT32, STAND_IN, Entry, Vendor, custom_op
from .._limits import UNTESTED_SIZE, Limit
from .._norms import layer_norm

_HALF_STATISTICS = Limit(
    "it rounds the mean that its backward reads to float16",
    lambda call, system: call.needs_grad and call.dtype == FLOAT16,
)


def _load() -> Callable[..., Any]:
    norm = custom_op("rms_norm_mlu")
    return lambda x, weight, epsilon: norm(x, weight, epsilon)[0]


VENDOR = Vendor(
    "mlu",
    "Cambricon",
    [
        Entry("rms_norm", "rms_norm_mlu", _load, dtypes=[FLOAT32, FLOAT16], limits=[UNTESTED_SIZE]),
        *batch_norm([FLOAT32, FLOAT16], has_sums=True),
        # It ignores a mask, and reads the key as if it had the query's heads.
        flash_attn([], [dim_up_to(128)], [FLOAT16]).entry(),
    ],
    STAND_IN,
    stock=[layer_norm([FLOAT32, FLOAT16], [_HALF_STATISTICS])],
)
