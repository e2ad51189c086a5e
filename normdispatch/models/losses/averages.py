"""A `paddle` for a stock loss to run with, in which an average over no tokens is a zero on the graph.

The losses average in two steps, and the second has lost what it would need. So the first returns a pending value.
"""

from dataclasses import dataclass
from typing import Any

import paddle
from paddle import Tensor

from normdispatch.models.rebinding import StandIn
from normdispatch.ops.masked_mean.functional import masked_mean


@dataclass(frozen=True, eq=False)
class Selection:
    """`values[mask]`, not carried out, since its shape would depend on the data."""

    values: Tensor
    mask: Tensor

    def astype(self, dtype: str) -> "Selection":
        return Selection(self.values.astype(dtype), self.mask)

    def mean(self) -> Tensor:
        # An index may have fewer axes than what it indexes.
        missing = list(range(self.mask.ndim, self.values.ndim))
        return masked_mean(self.values, self.mask.unsqueeze(missing) if missing else self.mask)


@dataclass(frozen=True, eq=False)
class TokenLosses:
    """The loss of each token, for code that selects by indexing."""

    values: Tensor

    def __gt__(self, bound: float) -> Tensor:
        return self.values > bound

    def __getitem__(self, mask: Tensor) -> Selection:
        return Selection(self.values, mask)

    def astype(self, dtype: str) -> "TokenLosses":
        return TokenLosses(self.values.astype(dtype))

    def reshape(self, shape: list[int]) -> Tensor:
        return self.values.reshape(shape)


@dataclass(frozen=True, eq=False)
class WeightedSum:
    """`sum(losses * weights)`, about to be divided by the sum of the weights, which need not be 0 or 1."""

    total: Tensor

    def __truediv__(self, weight: Tensor) -> Tensor:
        return self.total / paddle.where(weight == 0, paddle.ones_like(weight), weight)

    def sum(self) -> Tensor:
        return self.total


def _weighted_sum(terms: Tensor) -> WeightedSum:
    return WeightedSum(paddle.sum(terms))


MENDED_PADDLE: Any = StandIn(paddle, masked_select=Selection, mean=Selection.mean, sum=_weighted_sum)
