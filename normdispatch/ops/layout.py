"""Differentiable changes of layout around a dispatched op, which also work on a device with no kernels."""

from __future__ import annotations

from typing import Any

from paddle import Tensor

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
    """Swap an axis with the next. The result and its gradient are contiguous, which a poor device needs."""
    order = list(range(tensor.ndim))
    order[first : first + 2] = first + 1, first
    if is_symbolic(tensor):
        return tensor.transpose(order)
    return relay(tensor, lambda source: made_contiguous(source.transpose(order)), lambda grad: swap_axes(grad, first))
