"""Turning a checked call into a kernel's arguments: the fixed ones by position, declared features by keyword."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from paddle import Tensor

from normdispatch.dispatch.contract import Call, Kernel
from normdispatch.dispatch.op import CALL, Op

Invoke = Callable[[tuple[Tensor | None, ...]], Any]


def with_keywords(function: Callable[..., Any], kernel: Kernel, call: Call, **extra: Any) -> Callable[..., Any]:
    """Fill in the options that are features of this call, for forward and backward alike."""
    keywords = {name: value for name, value in call.options.items() if name in call.features} | extra
    if CALL in kernel.features:
        keywords[CALL] = call
    return functools.partial(function, **keywords) if keywords else function


def bind_forward(op: Op, kernel: Kernel, call: Call) -> Invoke:
    """A function of the op's tensors, with all else worked out now, since it runs on the hot path."""
    forward = with_keywords(kernel.forward, kernel, call)
    options = tuple(call.options.values())
    names: Sequence[str] = (*op.inputs, *call.options)
    positional = operator.itemgetter(*map(names.index, op.positional))
    by_keyword = [(name, names.index(name)) for name in call.inputs if name not in op.positional]
    if not by_keyword:
        return lambda tensors: forward(*positional(tensors + options))
    return lambda tensors: forward(*positional(tensors + options), **{name: tensors[i] for name, i in by_keyword})
