"""Paddle's own norm kernels, on any device that registers them, whether or not its vendor is known."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import paddle
from paddle import Tensor

import normdispatch as nd

from ._batch_norm import batch_norm
from ._entry import FLOAT32, FLOAT64, NARROW, Entry
from ._layout import aligned, trainable_alias
from ._limits import UNTESTED_SIZE, Limit, first_input, needs_kernel
from ._system import System, constant, operator
from .devices import vendors_of

BACKEND = "paddle"

# This is below our own kernels, the lowest of which has 40.
_PRIORITY = 30
_DTYPES = *NARROW, FLOAT64
_TESTED_ON = "x86-64 CPUs (layer_norm), and otherwise a stand-in device only"


def _operands(x: Tensor, weight: Tensor | None, bias: Tensor | None, channels: int) -> list[Tensor]:
    """The gradient kernels go wrong when a parameter is absent or an input is frozen, so they meet neither."""
    dtype = str(x.dtype).rpartition(".")[2].lower()
    tensors = [
        x,
        constant(channels, 1.0, dtype, x.place) if weight is None else weight,
        constant(channels, 0.0, dtype, x.place) if bias is None else bias,
    ]
    if paddle.is_grad_enabled():
        tensors = [trainable_alias(tensor) if tensor.stop_gradient else tensor for tensor in tensors]
    return list(map(aligned, tensors))


def _layer_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, epsilon: float, residual: Tensor | None = None
) -> Any:
    total = x if residual is None else x + residual
    rows = total.reshape([-1, x.shape[-1]])
    y = operator("layer_norm")(*_operands(rows, weight, bias, x.shape[-1]), epsilon, 1)
    y = (y[0] if isinstance(y, (tuple, list)) else y).reshape(x.shape)
    return y if residual is None else (y, total)


def _group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, num_groups: int, epsilon: float, channels_last: bool = False
) -> Tensor:
    """Vendors test their kernels with images, so x is given the rank of one."""
    batch, channels = x.shape[0], x.shape[-1 if channels_last else 1]
    image = x.reshape([batch, -1, 1, channels] if channels_last else [batch, channels, -1, 1])
    layout = "NHWC" if channels_last else "NCHW"
    y = operator("group_norm")(*_operands(image, weight, bias, channels), epsilon, num_groups, layout)
    return (y[0] if isinstance(y, (tuple, list)) else y).reshape(x.shape)


def _on(device: str, reason: str, is_exceeded: Any = lambda call: True) -> Limit:
    return Limit(f"on {device} {reason}", lambda call, system: call.device == device and is_exceeded(call))


def _limits(kernel: str) -> list[Limit]:
    return [
        needs_kernel(lambda: kernel),
        needs_kernel(lambda: kernel, in_backward=True),
        UNTESTED_SIZE,
        _FLOAT32_EPSILON,
    ]


_FLOAT32_EPSILON = Limit("it rounds epsilon to float32", lambda call, system: call.dtype == FLOAT64)
_OPTIONAL = ["no_weight", "no_bias"]

_ROW_AND_GROUP_NORMS = [
    Entry(
        "layer_norm",
        "layer_norm",
        lambda: _layer_norm,
        dtypes=_DTYPES,
        features=[*_OPTIONAL, "residual"],
        limits=[
            *_limits("layer_norm"),
            Limit("it raises for an epsilon above 0.001", lambda call, system: call.options["epsilon"] > 1e-3),
            _on("npu", "it rounds float32 weights to float16", lambda call: call.dtype == FLOAT32),
            _on("cpu", "a tiny epsilon magnifies its mean's error", lambda call: call.options["epsilon"] < 1e-6),
            _on("cpu", "its sums drift on rows of over 1,024", lambda call: first_input(call).shape[-1] > 1024),
            _on(
                "cpu",
                "its parameters' gradients drift over many rows",
                lambda call: call.needs_grad and math.prod(first_input(call).shape[:-1]) > 1024,
            ),
        ],
    ),
    Entry(
        "group_norm",
        "group_norm",
        lambda: _group_norm,
        dtypes=_DTYPES,
        features=[*_OPTIONAL, "channels_last"],
        limits=_limits("group_norm"),
    ),
]


def stock_kernels(device: str, system: System) -> Iterator[nd.Kernel]:
    entries = list(_ROW_AND_GROUP_NORMS)
    if device == "cpu":
        del entries[1]  # Its variance cancels under a large mean, as does that of the CPU's batch norm.
    elif not any(entry.name == "batch_norm" for vendor in vendors_of(device, system) for entry in vendor.entries):
        # A known vendor's batch norm is this same kernel, which must not escape that vendor's limits here.
        entries += batch_norm(NARROW, has_sums=True)
    for entry in entries:
        if dtypes := [dtype for dtype in entry.dtypes if system.has_kernel(entry.name, device, dtype)]:
            yield entry.kernel(
                entry.load(),
                system,
                backend=BACKEND,
                devices=[device],
                dtypes=dtypes,
                priority=_PRIORITY,
                tested_on=_TESTED_ON,
            )
