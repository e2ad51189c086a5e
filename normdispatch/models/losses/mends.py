"""The `Replacement`s for losses. Each runs the library's own code, with the averages of `averages`."""

import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import paddle

from normdispatch.dispatch.tracing import hidden_from_tracers
from normdispatch.models.losses.averages import MENDED_PADDLE, TokenLosses
from normdispatch.models.rebinding import Forward, StandIn, named_as, with_globals
from normdispatch.nn.class_swap import LayerClass

SFT_MODULE = "paddleformers.nn.criterion.sft_loss"
_BY_MASKED_MEAN = "nd.masked_mean, so that a batch without labels gives zero"
_BY_SAFE_DIVISION = "a division that gives zero for a batch without labels"


class Mend(ABC):
    @property
    @abstractmethod
    def description(self) -> str: ...

    @abstractmethod
    def mend(self, stock: Forward) -> Forward: ...

    def build_forward(self, base: LayerClass) -> Forward:
        # to_static would otherwise convert the stock source, and the mend would be lost.
        return hidden_from_tracers(named_as(base.forward, self.mend(base.forward)))


@dataclass(frozen=True)
class SelectsByCall(Mend):
    """`paddle.mean(paddle.masked_select(losses, mask))`."""

    @property
    def description(self) -> str:
        return _BY_MASKED_MEAN

    def mend(self, stock: Forward) -> Forward:
        return with_globals(stock, paddle=MENDED_PADDLE)


@dataclass(frozen=True)
class DividesByCount(SelectsByCall):
    """`paddle.sum(losses * mask) / mask.sum()`."""

    @property
    def description(self) -> str:
        return _BY_SAFE_DIVISION


@dataclass(frozen=True)
class SelectsByIndex(Mend):
    """`paddle.mean(losses[mask])`, where the losses come from `self.loss_func`."""

    gathers_with: str | None = None  # a PyLayer of the module, which the losses may pass through first

    @property
    def description(self) -> str:
        return _BY_MASKED_MEAN

    def mend(self, stock: Forward) -> Forward:
        def gather(losses: TokenLosses, **options: Any) -> TokenLosses:
            return TokenLosses(stock.__globals__[str(self.gathers_with)].apply(losses.values, **options))

        gatherer = {self.gathers_with: SimpleNamespace(apply=gather)} if self.gathers_with else {}
        rebound = with_globals(stock, paddle=MENDED_PADDLE, **gatherer)

        def forward(layer: paddle.nn.Layer, *arguments: Any, **keywords: Any) -> Any:
            # Read when it is called, since the stock code may assign another loss_func first.
            stand_in = StandIn(layer, loss_func=lambda *inputs: TokenLosses(layer.loss_func(*inputs)))
            return rebound(stand_in, *arguments, **keywords)

        return forward


@dataclass(frozen=True)
class SupervisedLoss(Mend):
    """PaddleFormers' `CriterionLayer`, which divides by the count at the end of a chain of functions."""

    @property
    def description(self) -> str:
        return _BY_SAFE_DIVISION

    def mend(self, stock: Forward) -> Forward:
        sft = sys.modules[SFT_MODULE]
        average = with_globals(sft.sft_postprocess_loss, paddle=MENDED_PADDLE)
        calculate = with_globals(sft.sft_calculate_loss, sft_postprocess_loss=average)
        single = with_globals(sft.sft_loss_forward, sft_calculate_loss=calculate)
        multiple = with_globals(sft.mtp_sft_loss_forward, sft_loss_forward=single)
        mended = {sft.sft_loss_forward: single, sft.mtp_sft_loss_forward: multiple}

        def forward(layer: paddle.nn.Layer, *arguments: Any, **keywords: Any) -> Any:
            function = mended.get(layer.loss_foward_fn)
            return stock(StandIn(layer, loss_foward_fn=function) if function else layer, *arguments, **keywords)

        return forward
