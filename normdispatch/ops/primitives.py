"""Casts and sums for the composed forms, mended where Paddle's own lose accuracy."""

from __future__ import annotations

import paddle
from paddle import Tensor

from normdispatch.dispatch.arguments import is_symbolic
from normdispatch.dispatch.paddle_private import tensor_dtype

_CAST_TO_FLOAT16_TRUNCATES = paddle.__version__.startswith("3.0.")

# Paddle adds float32 values one after another, so its sums drift with their length.
_BLOCK = 32


def cast(tensor: Tensor, dtype: str) -> Tensor:
    """Round to nearest, on every release. The tensor itself is returned if it already has the dtype."""
    source = tensor_dtype(tensor)
    if source == dtype:
        return tensor
    if dtype == "float16" and _CAST_TO_FLOAT16_TRUNCATES:
        tensor = cast(tensor, "float32")
        tensor = tensor + _distance_to_float16(tensor.detach())
    return tensor.astype(dtype)


def _distance_to_float16(values: Tensor) -> Tensor:
    values = values.clip(-65536.0, 65536.0)
    split = values * 8193.0  # Veltkamp's splitting keeps the top 11 bits
    normal = split - (split - values)
    subnormal = (values + 0.75) - 0.75  # float32 values near 0.75 are 2**-24 apart, as float16's smallest are
    return paddle.where(values.abs() < 2.0**-14, subnormal, normal) - values


def rsqrt(values: Tensor) -> Tensor:
    """On the CPU, Paddle's float32 rsqrt gives a value a last bit that depends on its position in the tensor."""
    if is_symbolic(values) or not values.place.is_cpu_place():
        return paddle.rsqrt(values)
    return cast(paddle.rsqrt(cast(values, "float64")), tensor_dtype(values))


def blocked_sum(tensor: Tensor, axis: int) -> Tensor:
    """The sum along the first or the last axis, which is kept with length 1."""
    shape = list(tensor.shape)
    length = shape[axis]
    if length <= _BLOCK or is_symbolic(tensor):
        return tensor.sum(axis, keepdim=True)
    if length % _BLOCK:
        padding = list(shape)
        padding[axis] = -length % _BLOCK
        # concat and not pad or a slice, which make strided tensors or need kernels that poor devices lack.
        zeros = paddle.to_tensor([0.0], dtype=tensor.dtype, place=tensor.place).expand(padding)
        tensor = paddle.concat([tensor, zeros], axis)
    if axis == 0:
        return blocked_sum(tensor.reshape([-1, _BLOCK, *shape[1:]]).sum(1), axis)
    return blocked_sum(tensor.reshape([*shape[:-1], -1, _BLOCK]).sum(-1), axis)
