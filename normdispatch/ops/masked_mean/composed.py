"""masked_mean in stock Paddle ops, with the signatures of a kernel. No shape depends on the data, so nothing syncs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor

from normdispatch.dispatch.dtypes import compute_dtype
from normdispatch.dispatch.paddle_private import tensor_dtype
from normdispatch.ops.primitives import blocked_sum, cast, constant, expand, non_zero, select, sizes


def forward(values: Tensor, mask: Tensor) -> Tensor:
    wide, shape = compute_dtype(tensor_dtype(values)), sizes(values)
    keep = _flat(non_zero(mask), shape)
    total = blocked_sum(select(keep, _flat(cast(values, wide), shape), 0.0), 0)
    return cast((total / _count(keep, wide)).sum(), tensor_dtype(values))


def backward(grad: Tensor, mask: Tensor, shape: tuple[int, ...]) -> Tensor:
    wide = compute_dtype(tensor_dtype(grad))
    keep = _flat(non_zero(mask), shape)
    share = cast(grad, wide) / _count(keep, wide)
    flat = select(keep, share.expand(keep.shape), 0.0)
    return cast(flat.reshape(shape) if shape else flat.sum(), tensor_dtype(grad))


def _flat(tensor: Tensor, shape: Sequence[Any]) -> Tensor:
    """A 0-d tensor is expanded, since reshaping one needs a kernel that poor devices lack."""
    return expand(tensor, list(shape) or [1]).reshape([-1])


def _count(keep: Tensor, dtype: str) -> Tensor:
    """At least 1, so that the mean of nothing is 0."""
    count = blocked_sum(keep.astype(dtype), 0)
    return paddle.maximum(count, constant(1.0, count))
