"""Make a layer's parameters from Paddle's `weight_attr` and `bias_attr` arguments."""

from __future__ import annotations

import math
from typing import Any

import paddle
from paddle import Tensor

# This is beyond any address space, but short of where Paddle's byte counts overflow.
_MOST_ELEMENTS = 1 << 48


def check_size(shape: list[int], name: str) -> None:
    if math.prod(shape) > _MOST_ELEMENTS:
        raise ValueError(f"{name} asks for a parameter of shape {shape}, which is too large to allocate")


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
