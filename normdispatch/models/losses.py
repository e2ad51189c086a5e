"""Fixes for losses that fail when every label is ignored.

Each fix runs the library's own code with `SAFE_PADDLE`, in which an average over no tokens is a zero on the graph. The
losses average in two steps, and the second lacks the mask that it would need. So the first returns a deferred value.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial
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

    def __truediv__(self, weight: "Tensor | WeightedSum") -> Tensor:
        weight = weight.total if isinstance(weight, WeightedSum) else weight
        return self.total / paddle.where(weight == 0, paddle.ones_like(weight), weight)

    def sum(self) -> Tensor:
        return self.total


SAFE_PADDLE: Any = Proxy(paddle, masked_select=Selection, mean=Selection.mean, sum=lambda x: WeightedSum(paddle.sum(x)))


class LossFix(ABC):
    """A `Replacement` for the `forward` of a loss."""

    description = "nd.masked_mean, so that a batch without labels gives zero"
    # to_static cannot convert the branches of fixed code, so code that branches on tensors is traced as it is in stock.
    is_fixed_when_traced = True

    def applies_to(self, layer: paddle.nn.Layer) -> bool:
        return True

    @abstractmethod
    def fix(self, stock: Forward) -> Forward: ...

    def build_forward(self, base: LayerClass) -> Forward:
        stock = base.forward
        # to_static would otherwise convert the stock source, and the fix would be lost.
        fixed = hidden_from_tracers(named_as(stock, self.fix(stock)))
        if self.is_fixed_when_traced:
            return fixed

        def forward(layer: paddle.nn.Layer, *arguments: Any, **keywords: Any) -> Any:
            return (fixed if paddle.in_dynamic_mode() else stock)(layer, *arguments, **keywords)

        return named_as(stock, forward)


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
class DividesInModel(DividesByCount):
    """That division is part of the `forward` of a whole model."""

    is_fixed_when_traced = False


@dataclass(frozen=True)
class NewZero(LossFix):
    """Without labels, the stock code drops the losses that it has just computed for `paddle.to_tensor([0.0])`."""

    sources: tuple[str, ...] = ("gen_loss_fct",)  # These sublayers give such losses.

    is_fixed_when_traced = False

    def fix(self, stock: Forward) -> Forward:
        def forward(layer: paddle.nn.Layer, *arguments: Any, **keywords: Any) -> Any:
            computed: list[Tensor] = []

            def record(name: str, *inputs: Tensor) -> Tensor:
                computed.append(getattr(layer, name)(*inputs))
                return computed[-1]

            def on_the_graph(zero: list[float]) -> Tensor:
                return paddle.to_tensor(zero) + masked_mean(computed[-1], paddle.zeros_like(computed[-1], "bool"))

            proxy = Proxy(layer, **{name: partial(record, name) for name in self.sources})
            return with_globals(stock, paddle=Proxy(paddle, to_tensor=on_the_graph))(proxy, *arguments, **keywords)

        return forward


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
