"""masked_mean in stock Paddle ops, with the signatures of a kernel. No shape depends on the data, so nothing syncs."""

from __future__ import annotations

import paddle
from paddle import Tensor

from normdispatch.dispatch.dtypes import compute_dtype
from normdispatch.dispatch.paddle_private import tensor_dtype
from normdispatch.ops.primitives import blocked_sum, cast, constant, non_zero, select, sizes


def forward(values: Tensor, mask: Tensor) -> Tensor:
    wide = compute_dtype(tensor_dtype(values))
    keep = _keep(mask, values)
    total = blocked_sum(select(keep, cast(values, wide).flatten(), 0.0), 0)
    return cast(total / _count(keep, wide), tensor_dtype(values)).reshape([])


def backward(grad: Tensor, mask: Tensor, shape: tuple[int, ...]) -> Tensor:
    wide = compute_dtype(tensor_dtype(grad))
    keep = non_zero(mask).reshape(mask.shape or [1]).expand(shape or [1]).flatten()
    share = cast(grad, wide).reshape([1]) / _count(keep, wide)
    return cast(select(keep, share.expand(keep.shape), 0.0), tensor_dtype(grad)).reshape(shape)


def _keep(mask: Tensor, values: Tensor) -> Tensor:
    keep = non_zero(mask)
    return (keep.expand(sizes(values)) if values.ndim else keep).flatten()


def _count(keep: Tensor, dtype: str) -> Tensor:
    """At least 1, so that the mean of nothing is 0."""
    count = blocked_sum(keep.astype(dtype), 0)
    return paddle.maximum(count, constant(1.0, count))
