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
    stacks = [
        (swap_axes(t, 2) if transpose else t).flatten(0, 1) for t, transpose in ((a, transpose_a), (b, transpose_b))
    ]
    return _with_batch_of(a, paddle.bmm(*stacks))


def _by_matrices(a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool) -> Tensor:
    pairs = zip(a.flatten(0, 1).unbind(), b.flatten(0, 1).unbind(), strict=True)
    return _with_batch_of(
        a, paddle.stack([_allocated(paddle.matmul(*pair, transpose_a, transpose_b)) for pair in pairs])
    )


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
