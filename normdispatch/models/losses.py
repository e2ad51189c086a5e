"""Fixes for losses that fail when every label is ignored.

Each fix runs the library's own code with `SAFE_PADDLE`, in which an average over no tokens is a zero on the graph. The
losses average in two steps, and the second lacks the mask that it would need. So the first returns a deferred value.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import paddle
from paddle import Tensor

from normdispatch._paddle.tracing import hidden_from_tracers
from normdispatch.models.rebinding import Forward, Proxy, named_as, with_globals
from normdispatch.nn.class_swap import LayerClass
from normdispatch.ops.masked_mean.op import masked_mean


@dataclass(frozen=True, eq=False)
class Selection:
    """This defers `values[mask]`, because the shape of that result would depend on the data."""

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
    """This holds the loss of each token, so that indexing it gives a `Selection`."""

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
    """This holds `sum(losses * weights)` until it is divided by the sum of the weights, which need not be 0 or 1."""

    total: Tensor

    def __truediv__(self, weight: Tensor) -> Tensor:
        return self.total / paddle.where(weight == 0, paddle.ones_like(weight), weight)

    def sum(self) -> Tensor:
        return self.total


SAFE_PADDLE: Any = Proxy(paddle, masked_select=Selection, mean=Selection.mean, sum=lambda x: WeightedSum(paddle.sum(x)))


class LossFix(ABC):
    """A `Replacement` for the `forward` of a loss."""

    description = "nd.masked_mean, so that a batch without labels gives zero"

    def applies_to(self, layer: paddle.nn.Layer) -> bool:
        return True

    @abstractmethod
    def fix(self, stock: Forward) -> Forward: ...

    def build_forward(self, base: LayerClass) -> Forward:
        # to_static would otherwise convert the stock source, and the fix would be lost.
        return hidden_from_tracers(named_as(base.forward, self.fix(base.forward)))


@dataclass(frozen=True)
class SelectsByCall(LossFix):
    """The stock loss is `paddle.mean(paddle.masked_select(losses, mask))`."""

    def fix(self, stock: Forward) -> Forward:
        return with_globals(stock, paddle=SAFE_PADDLE)


@dataclass(frozen=True)
class DividesByCount(SelectsByCall):
    """The stock loss is `paddle.sum(losses * mask) / mask.sum()`."""

    description = "a division that gives zero for a batch without labels"


@dataclass(frozen=True)
class SelectsByIndex(LossFix):
    """The stock loss is `paddle.mean(losses[mask])`, where the losses come from `self.loss_func`."""

    gathers_with: str | None = None  # The losses may first pass through the module's PyLayer of this name.

    def fix(self, stock: Forward) -> Forward:
        def gather(losses: TokenLosses, **options: Any) -> TokenLosses:
            return TokenLosses(stock.__globals__[str(self.gathers_with)].apply(losses.values, **options))

        gatherer = {self.gathers_with: SimpleNamespace(apply=gather)} if self.gathers_with else {}
        rebound = with_globals(stock, paddle=SAFE_PADDLE, **gatherer)

        def forward(layer: paddle.nn.Layer, *arguments: Any, **keywords: Any) -> Any:
            # `loss_func` is read when it is called, because the stock code may assign another one first.
            proxy = Proxy(layer, loss_func=lambda *inputs: TokenLosses(layer.loss_func(*inputs)))
            return rebound(proxy, *arguments, **keywords)

        return forward
