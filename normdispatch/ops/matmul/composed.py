"""A product of [batch, heads, rows, columns] tensors in three ways, each through other kernels of the device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor

from normdispatch.dispatch.guard import BadResultError
from normdispatch.dispatch.paddle_private import is_allocated
from normdispatch.ops.layout import swap_axes

# (a, b, transpose_a, transpose_b) -> the product
Product = Callable[[Tensor, Tensor, bool, bool], Tensor]


def _by_bmm(a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool) -> Tensor:
    left, right = swap_axes(a, 2) if transpose_a else a, swap_axes(b, 2) if transpose_b else b
    return _with_batch_of(a, paddle.bmm(_stack(left), _stack(right)))


def _by_matrices(a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool) -> Tensor:
    pairs = zip(_stack(a).unbind(), _stack(b).unbind(), strict=True)
    products = [_allocated(paddle.matmul(left, right, transpose_a, transpose_b)) for left, right in pairs]
    return _with_batch_of(a, paddle.stack(products))


def _stack(tensor: Tensor) -> Tensor:
    return tensor.reshape([-1, *tensor.shape[2:]])


def _allocated(product: Tensor) -> Tensor:
    """Handing an unallocated tensor to another op can crash."""
    if not is_allocated(product):
        raise BadResultError("unallocated", "returned an unallocated tensor for a product")
    return product


def _with_batch_of(a: Tensor, stack: Tensor) -> Tensor:
    return _allocated(stack).reshape([*a.shape[:2], *stack.shape[1:]])


def _kernel(product: Product) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def forward(a: Tensor, b: Tensor, transpose_b: bool) -> Tensor:
        return product(a, b, False, transpose_b)

    def backward(grad: Tensor, a: Tensor, b: Tensor, transpose_b: bool) -> tuple[Tensor, Tensor]:
        db = product(grad, a, True, False) if transpose_b else product(a, grad, True, False)
        return product(grad, b, False, not transpose_b), db

    return forward, backward


forward, backward = _kernel(paddle.matmul)
OTHER_FORMS = {"bmm": _kernel(_by_bmm), "matrices": _kernel(_by_matrices)}
