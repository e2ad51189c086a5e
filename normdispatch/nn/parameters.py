"""Make a layer's parameters from Paddle's `weight_attr` and `bias_attr` arguments."""

from __future__ import annotations

import math
from typing import Any

import paddle
from paddle import Tensor

# This is beyond any address space, but short of where Paddle's byte counts overflow.
_MOST_ELEMENTS = 1 << 48


def constant_parameter(
    layer: paddle.nn.Layer, shape: list[int], attr: Any, value: float, is_bias: bool
) -> Tensor | None:
    """Make a parameter in the layer's dtype. An `attr` of False gives none, and True or None starts it at `value`."""
    if attr is False:
        return None
    if math.prod(shape) > _MOST_ELEMENTS:
        raise ValueError(f"a parameter of shape {shape} is too large to allocate")
    initializer = paddle.nn.initializer.Constant(value)
    return layer.create_parameter(shape, None if attr is True else attr, layer._dtype, is_bias, initializer)
