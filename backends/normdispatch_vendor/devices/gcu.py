"""Enflame's GCU. Its custom ops have no gradient, and Paddle would cut the graph there without a word."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._batch_norm import batch_norm
from .._entry import FLOAT16, FLOAT32, STAND_IN, Entry, Vendor, custom_op
from .._limits import Limit
from .._paddle_rms_norm import stub

_DTYPES = (FLOAT32, FLOAT16)  # its batch norm takes float64 too, but computes in float32


def _load() -> Callable[..., Any]:
    norm = custom_op("rms_norm_gcu")
    return lambda x, weight, epsilon: norm(x, weight, epsilon)[0]


def _load_with_residual() -> Callable[..., Any]:
    norm = custom_op("fused_add_rms_norm_op")
    return lambda x, weight, epsilon, residual: tuple(norm(x, residual, weight, epsilon))


VENDOR = Vendor(
    "gcu",
    "Enflame",
    [
        Entry("rms_norm", "rms_norm_gcu", _load, dtypes=_DTYPES, has_gradient=False),
        Entry(
            "rms_norm",
            "fused_add_rms_norm_op",
            _load_with_residual,
            dtypes=_DTYPES,
            has_gradient=False,
            features=["residual"],
            limits=[Limit("it needs a residual", lambda call, system: "residual" not in call.features)],
        ),
        stub("it is a stub that returns uninitialised memory"),
        *batch_norm(_DTYPES),
    ],
    STAND_IN,
)
