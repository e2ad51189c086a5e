"""Run a library's own function with some of its names bound to our code. The library itself is not changed."""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

import paddle

Forward = Callable[..., Any]


def with_globals(function: Callable[..., Any], **overrides: object) -> Callable[..., Any]:
    """A twin of `function` that sees `overrides` in place of those globals of its module."""
    namespace = _Overlay(function.__globals__, overrides)
    twin = FunctionType(function.__code__, namespace, function.__name__, function.__defaults__, function.__closure__)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def named_as(stock: Callable[..., Any], function: Callable[..., Any]) -> Callable[..., Any]:
    """Give `function` the name and signature of `stock`. to_static reads a signature without unwrapping."""
    vars(function)["__signature__"] = inspect.signature(stock)
    return functools.wraps(stock)(function)


class _Overlay(dict[str, Any]):
    """Not a copy, so that the twin follows later changes to the module, as the original does."""

    def __init__(self, module: dict[str, Any], overrides: dict[str, object]) -> None:
        # The interpreter reads these two without asking __missing__.
        super().__init__(overrides, __name__=module["__name__"], __builtins__=module["__builtins__"])
        self._module = module

    def __missing__(self, name: str) -> Any:
        return self._module[name]


class StandIn:
    """Reads as `original`, apart from `overrides`. Assignments reach the original."""

    def __init__(self, original: object, /, **overrides: object) -> None:
        vars(self).update(overrides, _original=original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._original, name, value)


def snapshot(layer: paddle.nn.Layer, **overrides: object) -> StandIn:
    """A `StandIn` that is quick to read, for one call of code that does not read back what it assigns."""
    stand_in = StandIn(layer)
    vars(stand_in).update({**layer._sub_layers, **vars(layer), **overrides})
    return stand_in


def is_defined_in(function: object, module: str) -> bool:
    """Not by `__module__`, which functools.wraps copies to a replacement."""
    return bool(getattr(function, "__globals__", {}).get("__name__") == module)


def uses_names(function: object, *names: str) -> bool:
    """Whether the function's own code reads all of these globals or attributes."""
    return isinstance(function, FunctionType) and set(names) <= set(function.__code__.co_names)
