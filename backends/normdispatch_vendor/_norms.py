"""Paddle's own LayerNorm and GroupNorm kernels, which most devices implement."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import Tensor

from ._entry import FLOAT32, FLOAT64, NARROW, Entry
from ._layout import aligned, all_trainable
from ._limits import UNTESTED_SIZE, Limit, needs_kernel
from ._system import constant, operator

_FLOAT32_EPSILON = Limit("it rounds epsilon to float32", lambda call, system: call.dtype == FLOAT64)
_LARGE_EPSILON = Limit("it raises for an epsilon above 0.001", lambda call, system: call.options["epsilon"] > 1e-3)
_UNLIKE = Limit(
    "a residual must have x's dtype, and no parameter may be float64",
    lambda call, system: any(
        spec.dtype != call.dtype and (name == "residual" or spec.dtype == FLOAT64) for name, spec in call.inputs.items()
    ),
)


def _operands(x: Tensor, weight: Tensor | None, bias: Tensor | None, channels: int) -> list[Tensor]:
    """The gradient kernels go wrong when a parameter is absent or an input is frozen, so they meet neither."""
    dtype = str(x.dtype).rpartition(".")[2].lower()
    tensors = [
        x,
        constant(channels, 1.0, dtype, x.place) if weight is None else weight,
        constant(channels, 0.0, dtype, x.place) if bias is None else bias,
    ]
    return list(map(aligned, all_trainable(tensors)))


def _in_either_width(epsilon: float) -> float:
    """Return a double within a millionth of `epsilon`, whose low half is `epsilon` as a float.

    Paddle is widening this argument to a double, one kernel at a time, and never checks what a plug-in declares. One
    that still declares a float reads the low half of the same register.
    """
    low, high = struct.pack("<f", ctypes.c_float(epsilon).value), struct.pack("<d", epsilon)[4:]
    return float(struct.unpack("<d", low + high)[0])


def _run(name: str, operands: Sequence[Tensor], epsilon: float, *options: Any) -> Tensor:
    is_plug_in = operands[0].place.is_custom_place()
    y = operator(name)(*operands, _in_either_width(epsilon) if is_plug_in else epsilon, *options)
    return y[0] if isinstance(y, (tuple, list)) else y


def _cast(tensor: Any, dtype: Any) -> Any:
    return tensor if tensor is None or tensor.dtype == dtype else tensor.astype(dtype)


def _centred(
    sets: Tensor, axes: Sequence[int], weight: Tensor | None, bias: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """A shift changes neither the result nor its gradient. It is made in float32, where it cannot overflow a half."""
    sets, weight, bias = (_cast(tensor, paddle.float32) for tensor in (sets, weight, bias))
    return sets - sets.detach().mean(axes, keepdim=True), weight, bias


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
    if centre_first:
        rows, weight, bias = _centred(rows, [1], weight, bias)
    y = _cast(_run("layer_norm", _operands(rows, weight, bias, x.shape[-1]), epsilon, 1), x.dtype).reshape(x.shape)
    return y if residual is None else (y, total)


def _group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    num_groups: int,
    epsilon: float,
    channels_last: bool = False,
    *,
    centre_first: bool,
) -> Tensor:
    """Vendors test their kernels with images, so x is given the rank of one."""
    batch, channels, values = x.shape[0], x.shape[-1 if channels_last else 1], x
    if centre_first:
        groups = x.reshape(
            [batch, -1, num_groups, channels // num_groups] if channels_last else [batch, num_groups, -1]
        )
        values, weight, bias = _centred(groups, [1, 3] if channels_last else [2], weight, bias)
    image = values.reshape([batch, -1, 1, channels] if channels_last else [batch, channels, -1, 1])
    layout = "NHWC" if channels_last else "NCHW"
    y = _run("group_norm", _operands(image, weight, bias, channels), epsilon, num_groups, layout)
    return _cast(y, x.dtype).reshape(x.shape)


def _entry(
    op: str,
    function: Callable[..., Any],
    feature: str,
    dtypes: Sequence[str],
    limits: Sequence[Limit],
    has_gradient: bool,
    centre_first: bool,
) -> Entry:
    """`centre_first` is for a kernel whose sums drift or cancel under a large mean. It then runs in float32."""
    directions = [False, *[True] * has_gradient]
    present = [needs_kernel(lambda: op, in_backward, FLOAT32 if centre_first else None) for in_backward in directions]
    return Entry(
        op,
        op,
        lambda: functools.partial(function, centre_first=centre_first),
        dtypes=dtypes,
        has_gradient=has_gradient,
        features=["no_weight", "no_bias", feature, *["mixed_dtypes"] * centre_first],
        limits=[*present, UNTESTED_SIZE, *[_FLOAT32_EPSILON] * (FLOAT64 in dtypes), *[_UNLIKE] * centre_first, *limits],
    )


def layer_norm(
    dtypes: Sequence[str] = NARROW,
    limits: Sequence[Limit] = (),
    *,
    has_gradient: bool = True,
    centre_first: bool = False,
) -> Entry:
    return _entry("layer_norm", _layer_norm, "residual", dtypes, [_LARGE_EPSILON, *limits], has_gradient, centre_first)


def group_norm(
    dtypes: Sequence[str] = NARROW,
    limits: Sequence[Limit] = (),
    *,
    has_gradient: bool = True,
    centre_first: bool = False,
) -> Entry:
    return _entry("group_norm", _group_norm, "channels_last", dtypes, limits, has_gradient, centre_first)
