"""Paddle's own LayerNorm and GroupNorm kernels, which most devices implement."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from paddle import Tensor

from ._entry import FLOAT64, NARROW, Entry
from ._layout import aligned, all_trainable
from ._limits import UNTESTED_SIZE, Limit, needs_kernel
from ._system import constant, operator

_FLOAT32_EPSILON = Limit("it rounds epsilon to float32", lambda call, system: call.dtype == FLOAT64)
_LARGE_EPSILON = Limit("it raises for an epsilon above 0.001", lambda call, system: call.options["epsilon"] > 1e-3)


def _operands(x: Tensor, weight: Tensor | None, bias: Tensor | None, channels: int) -> list[Tensor]:
    """The gradient kernels go wrong when a parameter is absent or an input is frozen, so they meet neither."""
    dtype = str(x.dtype).rpartition(".")[2].lower()
    tensors = [
        x,
        constant(channels, 1.0, dtype, x.place) if weight is None else weight,
        constant(channels, 0.0, dtype, x.place) if bias is None else bias,
    ]
    return list(map(aligned, all_trainable(tensors)))


def _layer_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
    residual: Tensor | None = None,
    *,
    centre_first: bool,
) -> Any:
    total = x if residual is None else x + residual
    rows = total.reshape([-1, x.shape[-1]])
    if centre_first:  # A shift changes neither the result nor its gradient.
        rows = rows - rows.detach().mean(-1, keepdim=True)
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


def _entry(
    op: str, function: Callable[..., Any], feature: str, dtypes: Sequence[str], limits: list[Limit], has_gradient: bool
) -> Entry:
    present = [needs_kernel(lambda: op), *[needs_kernel(lambda: op, in_backward=True)] * has_gradient]
    return Entry(
        op,
        op,
        lambda: function,
        dtypes=dtypes,
        has_gradient=has_gradient,
        features=["no_weight", "no_bias", feature],
        limits=[*present, UNTESTED_SIZE, *[_FLOAT32_EPSILON] * (FLOAT64 in dtypes), *limits],
    )


def layer_norm(
    dtypes: Sequence[str] = NARROW,
    limits: Sequence[Limit] = (),
    *,
    has_gradient: bool = True,
    centre_first: bool = False,
) -> Entry:
    """`centre_first` is for a kernel whose sum drifts under a large mean."""
    function = functools.partial(_layer_norm, centre_first=centre_first)
    return _entry("layer_norm", function, "residual", dtypes, [_LARGE_EPSILON, *limits], has_gradient)


def group_norm(dtypes: Sequence[str] = NARROW, limits: Sequence[Limit] = (), *, has_gradient: bool = True) -> Entry:
    return _entry("group_norm", _group_norm, "channels_last", dtypes, list(limits), has_gradient)
