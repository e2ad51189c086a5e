"""Huawei's Ascend."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor

from .._batch_norm import batch_norm
from .._entry import FLOAT16, FLOAT32, NARROW, STAND_IN, Entry, Vendor, custom_op
from .._limits import UNTESTED_SIZE, Limit
from .._paddle_rms_norm import stub

_STORAGE_FORMAT = Limit(
    "with FLAGS_npu_storage_format it raises for channels last, and gives results in a private layout",
    lambda call, system: system.flag("FLAGS_npu_storage_format"),
)


def _load() -> Callable[..., Any]:
    norm = custom_op("rms_norm_npu")

    def forward(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        if weight.dtype != paddle.float32 and not weight.stop_gradient and paddle.is_grad_enabled():
            # The op gives a float32 gradient whatever the weight's dtype. The backward of these casts narrows it.
            weight = weight.astype(FLOAT32).astype(weight.dtype)
        return norm(x, weight, epsilon)[0]

    return forward


VENDOR = Vendor(
    "npu",
    "Huawei Ascend",
    [
        Entry("rms_norm", "rms_norm_npu", _load, dtypes=NARROW, limits=[UNTESTED_SIZE]),
        stub("it is registered only for export, and raises"),
        # It is registered for float64 too, but keeps its statistics in float32.
        *batch_norm([FLOAT32, FLOAT16], [_STORAGE_FORMAT], has_sums=True),
    ],
    STAND_IN,
)
