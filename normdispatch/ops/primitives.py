"""Building blocks for the composed forms, corrected where Paddle's own lose accuracy or need a rare kernel."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from normdispatch._paddle.devices import CPU, Device, call_isolated, device_at, host_place, is_grad_enabled
from normdispatch._paddle.tensors import from_values, integers, scalar, tensor_dtype
from normdispatch.autograd.attach import can_attach
from normdispatch.autograd.copies import linear_map, make_contiguous, transfer
from normdispatch.dispatch.arguments import is_symbolic

# Paddle adds float32 values one after another, so its sums drift with their length.
_BLOCK = 32
_MOST_AXES_TO_EXPAND = 6


def cast(tensor: Tensor, dtype: str) -> Tensor:
    """Round to nearest, on every release. The tensor itself is returned if it already has the dtype."""
    source = tensor_dtype(tensor)
    if source == dtype:
        return tensor
    if (
        "float16" not in (source, dtype)
        or is_symbolic(tensor)
        or not can_attach()
        or _rounds_to_float16(device := device_at(tensor.place))
    ):
        return tensor.astype(dtype)
    if source == "float16":  # The gradient is what Paddle would round.
        widened = functools.partial(Tensor.astype, dtype=dtype)
        return linear_map(tensor, widened, functools.partial(cast, dtype=source), widened)
    if device.name != CPU:  # It borrows the CPU's cast anyway, and its own arithmetic is not guarded here.
        return transfer(cast(transfer(tensor, host_place()), dtype), device.place)
    tensor = cast(tensor, "float32")
    return (tensor + _distance_to_float16(tensor.detach())).astype(dtype)


@functools.cache
def _rounds_to_float16(device: Device) -> bool:
    """Paddle's CPU cast is right only for exact values: 3.0 truncates, and 3.3 makes 2e-7 of some near 1e-26."""
    if device.name != CPU and not device.place.is_custom_place():
        return True
    probe = 2.0 ** np.arange(-126, 15, 0.3)
    rounded = call_isolated(device, False, from_values(probe, "float32", device.place).astype, "float16").numpy()
    return bool((rounded == probe.astype(np.float32).astype(np.float16)).all())


def _distance_to_float16(values: Tensor) -> Tensor:
    values = values.clip(-65536.0, 65536.0)
    split = values * 8193.0  # Veltkamp's splitting keeps the top 11 bits.
    normal = split - (split - values)
    subnormal = (values + 0.75) - 0.75  # Float32 values near 0.75 are 2**-24 apart, as float16's smallest are.
    return paddle.where(values.abs() < constant(2.0**-14, values), subnormal, normal) - values


def reshape(tensor: Tensor, shape: list[Any]) -> Tensor:
    """This is for a caller's tensor. It is left as it is if strided, and may be among paddle.grad's no_grad_vars."""
    if is_symbolic(tensor):
        return tensor.reshape(shape)

    def reshaped(source: Tensor) -> Tensor:
        return make_contiguous(source).reshape(shape)

    device, original = device_at(tensor.place), list(tensor.shape)
    if tensor.is_leaf or 0 in original:
        return call_isolated(device, is_grad_enabled(), reshaped, tensor)
    return call_isolated(
        device, is_grad_enabled(), linear_map, tensor, reshaped, lambda grad: reshape(grad, original), reshaped
    )


def dtypes_of(*tensors: Tensor | None) -> list[str]:
    return [tensor_dtype(tensor) for tensor in tensors if tensor is not None]


def sizes(tensor: Tensor) -> list[Any]:
    """The shape, with a traced value for each dimension that is not known yet."""
    return [paddle.shape(tensor)[axis] if size == -1 else size for axis, size in enumerate(tensor.shape)]


def constant(value: float, like: Tensor) -> Tensor:
    """A 0-d tensor in the dtype of `like`, and on its device rather than the default one."""
    if is_symbolic(like):
        return paddle.full([], value, like.dtype)
    result = scalar(value, tensor_dtype(like), like.place)
    # On a device without kernels, Paddle's backward raises if one operand is frozen.
    result.stop_gradient = like.stop_gradient
    return result


def positions(count: Any, like: Tensor, start: Any = 0) -> Tensor:
    """So many int64 values from `start` on, on the device of `like`."""
    if is_symbolic(like):
        return paddle.arange(count, dtype="int64") + start
    return integers(start, count, like.place)


def expand(tensor: Tensor, shape: Sequence[Any]) -> Tensor:
    """This works at any rank. Paddle's stops short of the nine axes that a tensor may have."""
    if len(shape) <= _MOST_AXES_TO_EXPAND or is_symbolic(tensor):
        return tensor.expand(shape)
    for axis, size in enumerate([1] * (len(shape) - tensor.ndim) + list(tensor.shape)):
        if size != shape[axis]:
            tensor = tensor.reshape([math.prod(shape[:axis]), 1, -1]).expand([-1, shape[axis], -1])
    return tensor.reshape(shape)


def select(keep: Tensor | None, values: Tensor, otherwise: float) -> Tensor:
    """`values` where `keep`, which broadcasts; None keeps all. Nothing leaks from a position that is not kept."""
    if keep is None:
        return values
    keep.stop_gradient = True  # In a traced graph, a reshape to unknown sizes unsets this, and `expand` then raises.
    # paddle.where would broadcast by adding zeros, on the default device.
    shape = sizes(values)
    return paddle.where(expand(keep, shape), values, expand(constant(otherwise, values), shape))


def non_zero(mask: Tensor) -> Tensor:
    if tensor_dtype(mask) == "bool":
        return mask
    return (cast(mask, "float32") if tensor_dtype(mask) in ("float16", "bfloat16") else mask).astype("bool")


def _rsqrt(values: Tensor) -> Tensor:
    """On the CPU, Paddle's float32 rsqrt gives a value a last bit that depends on its position in the tensor."""
    if is_symbolic(values) or not values.place.is_cpu_place():
        return paddle.rsqrt(values)
    return cast(paddle.rsqrt(cast(values, "float64")), tensor_dtype(values))


def inverse_spread(variance: Tensor, epsilon: float) -> Tensor:
    """1 / sqrt(variance + epsilon), or NaN where an overflow would give zeros, or an underflow has lost the digits."""
    square = variance + (variance * 0.0 + epsilon)
    if epsilon < (smallest := float(np.finfo(tensor_dtype(variance)).tiny)):
        square = select(square >= constant(smallest, square), square, math.nan)
    return _rsqrt(square)


def blocked_sum(tensor: Tensor, axis: int) -> Tensor:
    """The sum along an axis, which is kept with length 1."""
    shape = list(tensor.shape)
    axis %= len(shape)
    length = shape[axis]
    if length <= _BLOCK or is_symbolic(tensor):
        return tensor.sum(axis, keepdim=True)
    before, after = shape[:axis], shape[axis + 1 :]
    if length % _BLOCK:
        # A pad or a slice would make a strided tensor, or need a kernel that some devices lack.
        tensor = paddle.concat([tensor, constant(0.0, tensor).expand([*before, -length % _BLOCK, *after])], axis)
    # The sum is over three axes, since Paddle's reductions stop at a few more than that.
    blocks = tensor.reshape([-1, _BLOCK, math.prod(after)]).sum(1)
    return blocked_sum(blocks.reshape([*before, -1, *after]), axis)
