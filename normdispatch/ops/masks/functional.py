"""The public mask functions."""

from __future__ import annotations

from typing import Any

from paddle import Tensor

from normdispatch.dispatch.arguments import check_tensor
from normdispatch.dispatch.dispatcher import dispatch
from normdispatch.dispatch.dtypes import FLOATS
from normdispatch.dispatch.paddle_private import tensor_dtype
from normdispatch.dispatch.tracing import hidden_from_tracers, not_rewritten
from normdispatch.ops.checks import same_shape
from normdispatch.ops.layout import reshape
from normdispatch.ops.masks.definition import MASK_ADD, MASKED_SOFTMAX
from normdispatch.ops.primitives import sizes


@not_rewritten
def mask_add(
    scores: Tensor, mask: Tensor | None = None, *, padding_mask: Tensor | None = None, causal: bool = False
) -> Tensor:
    """Mask attention scores of shape [..., queries, keys]. The result saturates from below, and is never -inf.

    A position that any mask deselects gets the dtype's lowest finite value, whatever was there.

    Args:
        mask: Of the scores' rank, and broadcasts. A bool or integer one keeps where it is non-zero. A float one is
            added, and may also be [queries, keys].
        padding_mask: A tokenizer's [batch, keys], which keeps where it is non-zero in any dtype.
        causal: Each query sees only the keys up to its own. The last query sees the last key.
    """
    if getattr(mask, "ndim", 0) == 2:
        mask = _with_leading_axes(mask, scores)
    return dispatch(MASK_ADD, (scores, mask, padding_mask), (causal,))


@not_rewritten
def masked_softmax(
    scores: Tensor,
    mask: Tensor | None = None,
    *,
    padding_mask: Tensor | None = None,
    causal: bool = False,
    scale: float = 1.0,
) -> Tensor:
    """softmax(scores * scale + mask) over the keys, with the masks of `mask_add`.

    A position that is deselected or -inf gets exactly 0, and a row of only those is all zeros.
    """
    if getattr(mask, "ndim", 0) == 2:
        mask = _with_leading_axes(mask, scores)
    return dispatch(MASKED_SOFTMAX, (scores, mask, padding_mask), (causal, scale))


@hidden_from_tracers
def _with_leading_axes(mask: Any, scores: Any) -> Tensor:
    """A float [queries, keys] mask at the scores' rank. Any other is left for the op to judge."""
    check_tensor("scores", scores)
    check_tensor("mask", mask)
    if scores.ndim > 2 and tensor_dtype(mask) in FLOATS and same_shape(mask.shape, scores.shape[-2:]):
        return reshape(mask, [*[1] * (scores.ndim - 2), *sizes(mask)])
    return mask
