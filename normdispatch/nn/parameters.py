"""Check the arguments that all layers share, and make parameters from Paddle's `weight_attr` and `bias_attr`."""

from __future__ import annotations

import math
from typing import Any

import paddle
from paddle import Tensor

from normdispatch.dtypes import float_dtype_name
from normdispatch.ops.checks import finite_number, integer

# This is beyond any address space, but short of where Paddle's byte counts overflow.
_MOST_ELEMENTS = 1 << 48


def checked_shape(shape: Any, name: str) -> list[int]:
    sizes = [integer(size, name) for size in (shape if isinstance(shape, (list, tuple)) else [shape])]
    if not sizes or min(sizes) < 1:
        raise ValueError(f"{name} must be positive, not {shape!r}")
    if math.prod(sizes) > _MOST_ELEMENTS:
        raise ValueError(f"{name} asks for a parameter of shape {sizes}, which is too large to allocate")
    return sizes


def checked_epsilon(epsilon: object, eps: object = None) -> float:
    """Paddle 3.3 takes it under either name."""
    return finite_number(epsilon, "epsilon", lowest=0) if eps is None else finite_number(eps, "eps", lowest=0)


def layer_dtype(dtype: Any) -> str:
    return float_dtype_name(paddle.get_default_dtype() if dtype is None else dtype, "dtype")


def affine_parameters(
    layer: paddle.nn.Layer, size: int, weight_attr: Any, bias_attr: Any, device: Any = None
) -> tuple[Tensor | None, Tensor | None]:
    """A weight of ones and a bias of zeros, by default on the current device."""
    weight = constant_parameter(layer, [size], weight_attr, 1.0, is_bias=False)
    bias = constant_parameter(layer, [size], bias_attr, 0.0, is_bias=True)
    if device is not None:
        holder = paddle.nn.ParameterList([it for it in (weight, bias) if it is not None])
        holder.to(device=device)
    return weight, bias


def constant_parameter(
    layer: paddle.nn.Layer, shape: list[int], attr: Any, value: float, is_bias: bool
) -> Tensor | None:
    """Make a parameter in the layer's dtype. An `attr` of False gives none, and True or None starts it at `value`."""
    if attr is False:
        return None
    initializer = paddle.nn.initializer.Constant(value)
    try:
        return layer.create_parameter(shape, None if attr is True else attr, layer._dtype, is_bias, initializer)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{'bias_attr' if is_bias else 'weight_attr'}: {error}") from error
