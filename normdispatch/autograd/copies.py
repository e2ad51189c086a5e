"""Differentiable copies and changes of layout that need no kernel of the device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from paddle import Tensor

from normdispatch._paddle import devices, tensors
from normdispatch._paddle.devices import call_isolated, is_grad_enabled
from normdispatch._paddle.tensors import Tensors, contiguous, copy_to, is_allocated, made_contiguous, tensor_dtype
from normdispatch.autograd.attach import attach, can_attach

Change = Callable[[Tensor], Tensor]


def linear_map(tensor: Tensor, forward: Change, backward: Change, stock: Change) -> Tensor:
    """forward(tensor), through which gradients flow back by `backward`.

    `stock` does the same in ops that Paddle can differentiate, for a release on which nothing can be attached.
    """
    if tensor.stop_gradient or not is_grad_enabled():
        return call_isolated(None, False, forward, tensor)
    if not can_attach():
        return stock(tensor)

    def run_backward(grads: Tensors, saved: Tensors, create_graph: bool) -> Tensors:
        return {"source": call_isolated(None, create_graph, backward, grads["copy"])}

    return attach({"copy": call_isolated(None, False, forward, tensor)}, {"source": tensor}, {}, run_backward)["copy"]


def make_contiguous(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_contiguous() else linear_map(tensor, contiguous, lambda grad: grad, Tensor.clone)


def transfer(tensor: Tensor, place: Any) -> Tensor:
    """A copy on `place`. Without `attach` it stays on its device, since Paddle's own transfer cuts the graph."""
    origin = tensor.place
    return linear_map(tensor, lambda t: copy_to(contiguous(t), place), lambda g: transfer(g, origin), Tensor.clone)


def off_pinned_memory(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """Move tensors in pinned memory to the others' device, as Paddle's ops do. Without any, return `values` itself."""
    if not devices.HAS_PINNED_MEMORY:
        return values
    held = [it for it in values if isinstance(it, Tensor) and it.is_dense() and is_allocated(it)]
    pinned = {id(it) for it in held if devices.is_pinned(it.place)}
    if not pinned:
        return values
    place = devices.device_at(next((it for it in held if id(it) not in pinned), held[0]).place).place
    return tuple(transfer(it, place) if id(it) in pinned else it for it in values)


def distinct_copy(gradient: Tensor) -> Tensor:
    """Paddle accumulates into a gradient in place, so two inputs must not share one."""
    return transfer(gradient, gradient.place)


def differentiable_operand(tensor: Tensor) -> Tensor:
    """On a device without kernels, Paddle's backward of a product raises if either factor is frozen."""
    tensor = make_contiguous(tensor)
    if tensor.stop_gradient and "float" in tensor_dtype(tensor):
        tensor = tensor.detach()
        tensor.stop_gradient = False
    return tensor


def swap_axes(tensor: Tensor, first: int) -> Tensor:
    """Swap an axis with the next. The result and its gradient are contiguous."""
    if tensor.stop_gradient or not is_grad_enabled():
        return _swapped(tensor, first)
    return linear_map(
        tensor, lambda t: _swapped(t, first), lambda g: swap_axes(g, first), lambda t: t.moveaxis(first, first + 1)
    )


def _swapped(tensor: Tensor, first: int) -> Tensor:
    shape = list(tensor.shape)
    if 1 in shape[first : first + 2] and tensor.is_contiguous():  # Nothing moves, as in decoding.
        shape[first : first + 2] = shape[first + 1], shape[first]
        return tensors.reshape(tensor, shape)
    return made_contiguous(tensors.transpose(tensor, [*range(first), first + 1, first, *range(first + 2, len(shape))]))
