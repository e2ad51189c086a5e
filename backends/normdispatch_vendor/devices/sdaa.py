"""Tecorigin's SDAA."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._batch_norm import batch_norm
from .._entry import FLOAT16, FLOAT32, STAND_IN, Entry, Vendor, from_package
from .._limits import Limit, overflows_32_bits, rank_of

_BATCH_NORM_LIMITS = [
    Limit("it takes ranks 2 to 4", lambda call, system: rank_of(call) > 4),
    Limit("it needs an epsilon above 0", lambda call, system: call.options.get("epsilon") == 0),
]


def _load() -> Callable[..., Any]:
    norm: Callable[..., Any] = from_package("paddle_sdaa", "ops.fused_rms_norm", "paddle-sdaa")
    return norm


VENDOR = Vendor(
    "sdaa",
    "Tecorigin",
    [
        Entry("rms_norm", "custom_fused_rms_norm", _load, dtypes=[FLOAT32], limits=[overflows_32_bits("counts")]),
        *batch_norm([FLOAT32, FLOAT16], _BATCH_NORM_LIMITS),
    ],
    STAND_IN,
)
