"""The mask ops in stock Paddle ops, with the signatures of a kernel."""

from __future__ import annotations

import functools
import math

import numpy as np
import paddle
from paddle import Tensor

from normdispatch.dispatch.arguments import is_symbolic
from normdispatch.dispatch.copies import distinct_copy
from normdispatch.dispatch.dtypes import FLOATS, LARGEST, compute_dtype
from normdispatch.dispatch.paddle_private import tensor_dtype
from normdispatch.ops.primitives import blocked_sum, cast, constant, dtypes_of, non_zero, select, sizes


def mask_add_forward(
    scores: Tensor,
    mask: Tensor | None,
    *,
    padding_mask: Tensor | None = None,
    causal: bool = False,
    mask_grad: bool = False,
) -> Tensor:
    """max(scores + mask, lowest) where kept, and the dtype's lowest finite value elsewhere."""
    dtype = tensor_dtype(scores)
    lowest = -LARGEST[dtype]
    total = _logits(scores, mask, 1.0)
    # Negated, so that a NaN is kept.
    keep = _keep(scores, mask, padding_mask, causal, paddle.logical_not(total < constant(lowest, total)))
    return cast(select(keep, total, lowest), dtype)


def mask_add_backward(
    grad: Tensor,
    mask: Tensor | None,
    *,
    padding_mask: Tensor | None = None,
    causal: bool = False,
    mask_grad: bool = False,
) -> tuple[Tensor, Tensor | None]:
    kept = select(_keep(grad, mask, padding_mask, causal), cast(grad, compute_dtype(*dtypes_of(grad, mask))), 0.0)
    dscores = cast(kept, tensor_dtype(grad))
    return dscores, _mask_gradient(kept, mask, dscores) if mask_grad else None


def softmax_forward(
    scores: Tensor,
    mask: Tensor | None,
    scale: float,
    *,
    padding_mask: Tensor | None = None,
    causal: bool = False,
    mask_grad: bool = False,
) -> Tensor:
    """softmax(scores * scale + mask) over the kept positions, and exactly 0 elsewhere."""
    logits = _logits(scores, mask, scale)
    keep = _keep(scores, mask, padding_mask, causal, paddle.logical_not(logits <= constant(-math.inf, logits)))
    # Paddle's softmax makes NaN of a row of -inf, and 1e-28 of a single one.
    row_has_a_key = paddle.any(keep, -1, keepdim=True)
    weights = paddle.nn.functional.softmax(select(row_has_a_key, select(keep, logits, -math.inf), 0.0), -1)
    return cast(select(keep, weights, 0.0), tensor_dtype(scores))


def softmax_backward(
    grad: Tensor, y: Tensor, scale: float, *, mask: Tensor | None = None, causal: bool = False, mask_grad: bool = False
) -> tuple[Tensor, Tensor | None]:
    """y * (grad - sum(grad * y)), in which a position of weight 0 takes no part."""
    wide = compute_dtype(*dtypes_of(y, mask))
    weights = cast(y, wide)
    used = non_zero(weights)  # Paddle's != takes values within 1e-8 for equal
    products = select(used, cast(grad, wide), 0.0) * weights
    dlogits = select(used, products - weights * blocked_sum(products, -1), 0.0)
    dscores = cast(_scaled(dlogits, scale), tensor_dtype(y))
    return dscores, _mask_gradient(dlogits, mask, dscores) if mask_grad else None


def _is_additive(mask: Tensor | None) -> bool:
    return mask is not None and tensor_dtype(mask) in FLOATS


def _scaled(values: Tensor, scale: float) -> Tensor:
    return values if scale == 1 else values * scale


def _logits(scores: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    wide = compute_dtype(*dtypes_of(scores, mask))
    scaled = _scaled(cast(scores, wide), scale)
    return scaled + cast(mask, wide) if _is_additive(mask) else scaled


def _keep(
    scores: Tensor, mask: Tensor | None, padding_mask: Tensor | None, causal: bool, also: Tensor | None = None
) -> Tensor | None:
    """Where every mask keeps, in a shape that broadcasts to the scores'; None for everywhere."""
    conditions = [] if mask is None or _is_additive(mask) else [non_zero(mask)]
    if padding_mask is not None:
        batch, keys = sizes(padding_mask)
        conditions.append(non_zero(padding_mask).reshape([batch, *[1] * (scores.ndim - 2), keys]))
    if causal:
        queries, keys = sizes(scores)[-2:]
        conditions.append(_positions(keys, scores) <= _positions(queries, scores).unsqueeze(-1) + (keys - queries))
    if also is not None:
        conditions.append(also)
    return functools.reduce(paddle.logical_and, conditions) if conditions else None


def _positions(count: int | Tensor, like: Tensor) -> Tensor:
    if is_symbolic(like):
        return paddle.arange(count, dtype="int64")
    return paddle.to_tensor(np.arange(count, dtype=np.int64), place=like.place)


def _mask_gradient(gradient: Tensor, mask: Tensor, dscores: Tensor) -> Tensor:
    for axis, size in enumerate(mask.shape):
        if size != gradient.shape[axis]:
            gradient = blocked_sum(gradient, axis)
    gradient = cast(gradient, tensor_dtype(mask))
    return distinct_copy(gradient) if gradient is dscores else gradient
