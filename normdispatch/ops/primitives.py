"""Casts and sums for the composed forms, mended where Paddle's own lose accuracy."""

from __future__ import annotations

import paddle
from paddle import Tensor

from normdispatch.dispatch.paddle_private import is_traced, tensor_dtype

_CAST_TO_FLOAT16_TRUNCATES = paddle.__version__.startswith("3.0.")

# Paddle adds float32 values one after another, so its sums drift with their length.
_SUM_BLOCK = 256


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


def blocked_sum(tensor: Tensor, axis: int) -> Tensor:
    """The sum along the first or the last axis, which is kept with length 1."""
    shape = list(tensor.shape)
    length = shape[axis]
    block = _SUM_BLOCK if axis == 0 else 8 * _SUM_BLOCK  # along a row, each vector lane has a sum of its own
    if length <= block or is_traced(tensor) or tensor.is_dist():
        return tensor.sum(axis, keepdim=True)
    if length % block:
        padding = list(shape)
        padding[axis] = -length % block
        # concat and not pad or a slice, which make strided tensors or need kernels that poor devices lack.
        zeros = paddle.to_tensor([0.0], dtype=tensor.dtype, place=tensor.place).expand(padding)
        tensor = paddle.concat([tensor, zeros], axis)
    if axis == 0:
        return blocked_sum(tensor.reshape([-1, block, *shape[1:]]).sum(1), axis)
    return blocked_sum(tensor.reshape([*shape[:-1], -1, block]).sum(-1), axis)
