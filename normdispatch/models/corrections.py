"""The declared corrections for losses that fail when every label is ignored."""

from collections.abc import Callable
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from normdispatch._paddle.tensors import tensor_dtype
from normdispatch.dtypes import FLOATS
from normdispatch.models.deferred import Step, current, evaluate, state_of
from normdispatch.models.replacement import Replacement
from normdispatch.models.substitution import Substitution
from normdispatch.ops.masked_mean.op import masked_mean

_TENSORS = Tensor, paddle.pir.Value


class Selection(NamedTuple):
    """This is `values[mask]`, whose mean needs the mask."""

    values: Tensor
    mask: Tensor


def _select(x: Any, mask: Any) -> Any:
    x, mask = evaluate(x), evaluate(mask)
    is_mask = isinstance(x, _TENSORS) and isinstance(mask, _TENSORS) and tensor_dtype(mask) == "bool"
    return Step(Selection(x, mask), None, x.dtype) if is_mask and tensor_dtype(x) in FLOATS else NotImplemented


def _cast(x: Any, dtype: Any) -> Any:
    if type(selection := state_of(x)) is not Selection:
        return NotImplemented
    values = selection.values.astype(dtype)
    return Step(Selection(values, selection.mask), None, values.dtype)


def _mean(x: Any) -> Any:
    if type(selection := state_of(x)) is not Selection:
        return NotImplemented
    # An index may have fewer axes than what it indexes.
    missing = list(range(selection.mask.ndim, selection.values.ndim))
    return masked_mean(selection.values, selection.mask.unsqueeze(missing) if missing else selection.mask)


def _divide(total: Any, weight: Any) -> Any:
    """The weight is the sum of a mask, whose entries need not be 0 or 1."""
    if not all(isinstance(it, _TENSORS) and it.ndim == 0 for it in (total, weight)):
        return NotImplemented
    return total / paddle.where(weight == 0, paddle.ones_like(weight), weight)


def _remember(stock: Callable[..., Tensor], /, *arguments: Any) -> Tensor:
    current.last_loss = stock(*map(evaluate, arguments))
    return current.last_loss


def _zero_on_the_graph(data: Any) -> Any:
    if type(data) is not list or data != [0.0] or (losses := current.last_loss) is None:
        return NotImplemented
    return paddle.to_tensor(data) + masked_mean(losses, paddle.zeros_like(losses, "bool"))


_OF_NOTHING = "the mean of no tokens is NaN"
MEAN_OF_SELECTION = Replacement(
    "nd.masked_mean, so that a batch without labels gives zero",
    (
        *(Substitution(f"paddle.{it}", _select) for it in ("getitem", "masked_select")),
        Substitution("paddle.astype", _cast, is_a_step=True),
        Substitution("paddle.mean", _mean, corrects=_OF_NOTHING, is_a_step=True),
        _DIVISION := Substitution("paddle.divide", _divide, corrects=_OF_NOTHING),
    ),
)
DIVISION_BY_COUNT = Replacement("a division that gives zero for a batch without labels", (_DIVISION,))
# to_static cannot convert the branches of rewritten code, so code that branches on tensors is traced as it is in stock.
NEW_ZERO = Replacement(
    MEAN_OF_SELECTION.description,
    (
        Substitution("paddle.nn.layer.loss.CrossEntropyLoss", _remember, takes_stock=True),
        Substitution(
            "paddle.to_tensor", _zero_on_the_graph, corrects="a new zero leaves parameters without a gradient"
        ),
    ),
    is_traced=False,
)
