"""The public masked_mean function."""

from __future__ import annotations

from paddle import Tensor

from normdispatch.dispatch.dispatcher import dispatch
from normdispatch.dispatch.tracing import not_rewritten
from normdispatch.ops.masked_mean.definition import MASKED_MEAN


@not_rewritten
def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean of `values` where `mask` is non-zero, as a 0-d tensor. `mask` has their rank, and broadcasts.

    The mean of nothing is a zero that is still attached to the graph, so every parameter gets a zero gradient and no
    rank of a distributed job skips its backward.
    """
    return dispatch(MASKED_MEAN, (values, mask), ())
