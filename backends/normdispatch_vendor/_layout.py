"""Handing tensors over in the form that vendors test their kernels with."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import Tensor

_VECTOR_BYTES = 16


def aligned(tensor: Tensor | None) -> Tensor | None:
    """A slice can start anywhere, and a misaligned vector load ends a GPU's context."""
    return tensor if tensor is None or tensor.data_ptr() % _VECTOR_BYTES == 0 else tensor.clone()


def trainable_alias(tensor: Tensor) -> Tensor:
    """Return a trainable leaf over the same memory."""
    alias = tensor.detach()
    alias.stop_gradient = False
    return alias


def all_trainable(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Gradient kernels get a null pointer for each frozen input, and many do not expect one."""
    if not paddle.is_grad_enabled():
        return list(tensors)
    return [trainable_alias(tensor) if tensor.stop_gradient else tensor for tensor in tensors]


def at_rank(norm: Callable[..., Any], rank: int) -> Callable[..., Any]:
    def forward(x: Tensor, weight: Tensor | None, epsilon: float, **tensors: Tensor) -> Any:
        shape = x.shape
        tensors = {name: aligned(tensor) for name, tensor in tensors.items()}
        if len(shape) == rank:
            return norm(aligned(x), aligned(weight), epsilon, **tensors)
        rows = [*[1] * (rank - 2), -1, shape[-1]]
        if "residual" in tensors:
            tensors["residual"] = tensors["residual"].reshape(rows)
        result = norm(aligned(x.reshape(rows)), aligned(weight), epsilon, **tensors)
        return tuple(part.reshape(shape) for part in result) if "residual" in tensors else result.reshape(shape)

    return forward
