"""Turning a checked call into a kernel's arguments: the fixed ones by position, declared features by keyword."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from paddle import Tensor

from normdispatch.dispatch.contract import Call, Kernel
from normdispatch.dispatch.op import PREPARE, Op

Arguments = tuple[Tensor | None, ...]  # an op's tensors, in the order of Op.inputs


class BoundForward(NamedTuple):
    """In parts, so that the hot path can put them together without a frame of its own."""

    function: Callable[..., Any]
    pick: Callable[[tuple[Any, ...]], Any]
    options: tuple[Any, ...]

    def run(self, tensors: Arguments) -> Any:
        return self.function(*self.pick(tensors + self.options))


def specialised(function: Callable[..., Any], kernel: Kernel, call: Call) -> Callable[..., Any]:
    """A kernel's forward or backward, with this call's optional settings filled in."""
    if PREPARE in kernel.features:
        prepared: Callable[..., Any] = function(call)
        return prepared
    keywords = {name: value for name, value in call.options.items() if name in call.features}
    return functools.partial(function, **keywords) if keywords else function


def bind_forward(op: Op, kernel: Kernel, call: Call) -> BoundForward:
    forward = specialised(kernel.forward, kernel, call)
    keywords = [name for name in call.inputs if name not in op.positional]
    pick: Callable[[tuple[Any, ...]], Any]
    pick = operator.itemgetter(*map((*op.inputs, *call.options).index, (*op.positional, *keywords)))
    count = len(op.positional)
    if count == 1 and not keywords:  # itemgetter would give the value itself, and not a tuple of it
        pick = operator.itemgetter(slice(1))

    def with_keywords(*values: Any) -> Any:
        return forward(*values[:count], **dict(zip(keywords, values[count:], strict=True)))

    return BoundForward(with_keywords if keywords else forward, pick, tuple(call.options.values()))
