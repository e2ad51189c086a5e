"""Read from a layer's bytecode what it may call, before it is run."""

import inspect
from collections.abc import Iterator
from types import CodeType

from normdispatch.nn.class_swap import LayerClass


def names_in_forward(cls: LayerClass) -> Iterator[str]:
    """Yield the names that `forward` uses, itself or through methods and through functions outside Paddle."""
    pending, seen = [cls.forward], set()
    while pending:
        function = inspect.unwrap(pending.pop())
        if not inspect.isfunction(function) or function in seen:
            continue
        seen.add(function)
        names = list(_code_names(function.__code__))
        yield from names
        if not str(function.__module__).startswith("paddle."):
            pending += (function.__globals__.get(name) for name in names)
            pending += (vars(base).get(name) for name in names for base in cls.__mro__)
        pending = list(filter(inspect.isfunction, pending))


def _code_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names + code.co_freevars
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_names(constant)
