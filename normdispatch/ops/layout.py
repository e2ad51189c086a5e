"""Differentiable changes of layout around a dispatched op, which also work on a device with no kernels."""

from __future__ import annotations

from typing import Any

from paddle import Tensor

from normdispatch.dispatch import paddle_private as private
from normdispatch.dispatch.arguments import is_symbolic
from normdispatch.dispatch.copies import make_contiguous, relay
from normdispatch.dispatch.device import device_of
from normdispatch.dispatch.paddle_private import is_grad_enabled
from normdispatch.dispatch.tensors import made_contiguous


def reshape(tensor: Tensor, shape: list[Any]) -> Tensor:
    if is_symbolic(tensor):
        return tensor.reshape(shape)
    with device_of(tensor).isolated(is_grad_enabled()):
        return make_contiguous(tensor).reshape(shape)


def swap_axes(tensor: Tensor, first: int) -> Tensor:
    """Swap an axis of an eager tensor with the next. The result and its gradient are contiguous, for poor devices."""
    if tensor.stop_gradient or not is_grad_enabled():
        return _swapped(tensor, first)
    return relay(tensor, lambda source: _swapped(source, first), lambda grad: swap_axes(grad, first))


def _swapped(tensor: Tensor, first: int) -> Tensor:
    shape = list(tensor.shape)
    if 1 in shape[first : first + 2] and tensor.is_contiguous():  # as in decoding: nothing moves
        shape[first : first + 2] = shape[first + 1], shape[first]
        return private.reshape(tensor, shape)
    return made_contiguous(private.transpose(tensor, [*range(first), first + 1, first, *range(first + 2, len(shape))]))
