"""Differentiable copies that work on a device with no kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from paddle import Tensor

from normdispatch.dispatch import paddle_private as private
from normdispatch.dispatch.gradients import attach
from normdispatch.dispatch.op import Tensors
from normdispatch.dispatch.tensors import contiguous


def relay(tensor: Tensor, forward: Callable[[Tensor], Tensor], backward: Callable[[Tensor], Tensor]) -> Tensor:
    """A copy made by `forward`, through which gradients flow back by `backward`."""
    with private.Isolated(None, grad=False):
        copy = forward(tensor)
    if tensor.stop_gradient or not private.is_grad_enabled():
        return copy

    def relay_back(grads: Tensors, saved: Tensors, create_graph: bool) -> Tensors:
        with private.Isolated(None, grad=create_graph):
            return {"source": backward(grads["copy"])}

    return attach({"copy": copy}, {"source": tensor}, {}, relay_back)["copy"]


def make_contiguous(tensor: Tensor) -> Tensor:
    """Differentiable, and needs no kernel of the device."""
    return tensor if tensor.is_contiguous() else relay(tensor, contiguous, lambda grad: grad)


def transfer(tensor: Tensor, place: Any) -> Tensor:
    """A differentiable copy on `place`, which needs no kernel of the device."""
    origin = tensor.place
    return relay(tensor, lambda t: private.copy_to(contiguous(t), place), lambda grad: transfer(grad, origin))


def distinct_copy(gradient: Tensor) -> Tensor:
    """Paddle accumulates into a gradient in place, so two inputs must not share one."""
    return transfer(gradient, gradient.place)


def differentiable_operand(tensor: Tensor) -> Tensor:
    """On a device without kernels, Paddle's backward of a product raises if either factor is frozen."""
    tensor = make_contiguous(tensor)
    if tensor.stop_gradient and "float" in private.tensor_dtype(tensor):
        tensor = tensor.detach()
        tensor.stop_gradient = False
    return tensor
