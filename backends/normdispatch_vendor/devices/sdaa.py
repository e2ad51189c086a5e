"""Tecorigin's SDAA."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._batch_norm import batch_norm
from .._entry import FLOAT16, FLOAT32, STAND_IN, Entry, Vendor, from_package
from .._limits import Limit, first_input, frozen

_BACKWARD_LIMITS = [
    frozen("x", "its backward fails"),
    Limit("its backward takes ranks 2 to 4", lambda call, system: call.needs_grad and len(first_input(call).shape) > 4),
]


def _load() -> Callable[..., Any]:
    norm: Callable[..., Any] = from_package("paddle_sdaa", "ops.fused_rms_norm", "paddle-sdaa")
    return norm


VENDOR = Vendor(
    "sdaa",
    "Tecorigin",
    [
        Entry("rms_norm", "custom_fused_rms_norm", _load, dtypes=[FLOAT32]),
        *batch_norm([FLOAT32, FLOAT16], backward_limits=_BACKWARD_LIMITS),
    ],
    STAND_IN,
)
