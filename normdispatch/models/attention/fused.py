"""`nd.attention` in place of a model's own ops, whose tensors the model may go on to change in place."""

import functools
import weakref
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from normdispatch._paddle.devices import is_grad_enabled, is_on_host
from normdispatch._paddle.engine import add_grad_hook
from normdispatch._paddle.tensors import made_contiguous, transpose
from normdispatch.models.attention.products import copy_of, on_one_device
from normdispatch.models.deferred import Step, evaluate, state_of
from normdispatch.ops.attention.op import seeded_attention

SWAP_HEADS_AND_SEQUENCE = [0, 2, 1, 3]

_last_mask: list[weakref.ref[Tensor]] = []


class Output(NamedTuple):
    """Ours is [batch, queries, heads, dim]. The stock result has the heads first, or is a view of one that has."""

    tensor: Tensor
    has_heads_first: bool

    def step(self) -> Step:
        shape = [self.tensor.shape[it] for it in (SWAP_HEADS_AND_SEQUENCE if self.has_heads_first else range(4))]
        return Step(self, shape, self.tensor.dtype, self.as_in_stock)

    def as_in_stock(self) -> Tensor:
        stock = made_contiguous(transpose(self.tensor, SWAP_HEADS_AND_SEQUENCE))
        return stock if self.has_heads_first else transpose(stock, SWAP_HEADS_AND_SEQUENCE)


class Repeated(NamedTuple):
    """Each head of the tensor is repeated for its group of queries, which the fused op does not need."""

    tensor: Tensor
    axis: int
    repeats: int

    def step(self) -> Step:
        shape = [size * self.repeats if axis == self.axis else size for axis, size in enumerate(self.tensor.shape)]
        return Step(self, shape, self.tensor.dtype)

    def as_in_stock(self) -> Tensor:
        shape = self.tensor.shape
        spread = self.tensor.unsqueeze(self.axis + 1).expand(
            [*shape[: self.axis + 1], self.repeats, *shape[self.axis + 1 :]]
        )
        return spread.reshape(self.step().shape)


def grouped(key: Any, value: Any, axis: int) -> tuple[Tensor, Tensor]:
    """Return both without their repeats, if they have the same ones on this axis."""
    first, second = state_of(key), state_of(value)
    if type(first) is type(second) is Repeated and first[1:] == second[1:] and first.axis == axis:
        return first.tensor, second.tensor
    return evaluate(key), evaluate(value)


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, **options: Any) -> Any:
    """Our backward reads the inputs and the output, and that of the stock steps need not. So it gets its own."""
    query, key, value, mask = tensors = on_one_device(query, key, value, mask)
    if not is_grad_enabled() or all(it is None or it.stop_gradient for it in (*tensors, options.get("sinks"))):
        return seeded_attention(query, key, value, mask=mask, **options)
    mask = None if mask is None else _copy_of_mask(mask)
    result = seeded_attention(copy_of(query), copy_of(key), copy_of(value), mask=mask, **options)
    output = result[0] if isinstance(result, tuple) else result
    if mask is not None and not output.stop_gradient:
        add_grad_hook(output, functools.partial(lambda kept, grad: None, mask))  # So the graph keeps the copy.
    return (output.clone(), result[1]) if isinstance(result, tuple) else output.clone()


def _copy_of_mask(mask: Tensor) -> Tensor:
    """A mask is as large as the scores, so the layers of a model share one copy of theirs."""
    if not (mask.stop_gradient and is_on_host(mask) and mask.dtype in (paddle.float32, paddle.bool)):
        return copy_of(mask)
    last = next((it() for it in _last_mask), None)
    if last is None or (last.shape, last.dtype) != (mask.shape, mask.dtype) or not last.equal_all(mask):
        _last_mask[:] = [weakref.ref(last := copy_of(mask))]
    return last
