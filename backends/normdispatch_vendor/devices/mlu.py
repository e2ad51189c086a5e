"""Cambricon's MLU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._batch_norm import batch_norm
from .._entry import FLOAT16, FLOAT32, STAND_IN, Entry, Vendor, custom_op
from .._limits import UNTESTED_SIZE


def _load() -> Callable[..., Any]:
    norm = custom_op("rms_norm_mlu")
    return lambda x, weight, epsilon: norm(x, weight, epsilon)[0]


VENDOR = Vendor(
    "mlu",
    "Cambricon",
    [
        Entry("rms_norm", "rms_norm_mlu", _load, dtypes=[FLOAT32, FLOAT16], limits=[UNTESTED_SIZE]),
        *batch_norm([FLOAT32, FLOAT16], has_sums=True),
    ],
    STAND_IN,
)
