"""Run a library's own function with some of its names bound to our code. The library itself is not changed."""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

import paddle

Forward = Callable[..., Any]


def with_globals(function: Callable[..., Any], **overrides: object) -> Callable[..., Any]:
    """Return a copy of `function` that sees `overrides` in place of those globals of its module."""
    namespace = _Overlay(function.__globals__, overrides)
    copy = FunctionType(function.__code__, namespace, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def named_as(stock: Callable[..., Any], function: Callable[..., Any]) -> Callable[..., Any]:
    """Give `function` the name and signature of `stock`. to_static reads a signature without unwrapping."""
    vars(function)["__signature__"] = inspect.signature(stock)
    return functools.wraps(stock)(function)


class _Overlay(dict[str, Any]):
    """Globals that are read from the module at each use, so that later changes to it are followed."""

    def __init__(self, module: dict[str, Any], overrides: dict[str, object]) -> None:
        # The interpreter reads these two without asking __missing__.
        super().__init__(overrides, __name__=module["__name__"], __builtins__=module["__builtins__"])
        self._module = module

    def __missing__(self, name: str) -> Any:
        return self._module[name]


class Proxy:
    """A proxy has the attributes of `original`, apart from `overrides`. Assignments reach the original."""

    def __init__(self, original: object, /, **overrides: object) -> None:
        vars(self).update(overrides, _original=original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._original, name, value)


def snapshot(layer: paddle.nn.Layer, **overrides: object) -> Proxy:
    """Return a `Proxy` that is quick to read. It suits one call of code that does not read back what it assigns."""
    proxy = Proxy(layer)
    vars(proxy).update({**layer._sub_layers, **vars(layer), **overrides})
    return proxy


def is_defined_in(function: object, module: str) -> bool:
    """This looks at the function's globals, because functools.wraps copies `__module__` to a replacement."""
    return bool(getattr(function, "__globals__", {}).get("__name__") == module)


def uses_name(function: object, name: str) -> bool:
    """Return whether the function's own code reads this global or attribute."""
    return isinstance(function, FunctionType) and name in function.__code__.co_names


def takes_arguments_of(function: Callable[..., Any], stock: Callable[..., Any]) -> bool:
    """Return whether `function` has a parameter for each one that `stock` names."""
    ours = inspect.signature(function).parameters
    return all(it.name in ours or it.kind is it.VAR_KEYWORD for it in inspect.signature(stock).parameters.values())


def called_like(stock: Callable[..., Any], function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` with the parameter order and defaults of `stock`, which differ between releases."""
    parameters = inspect.signature(stock).parameters
    names = list(parameters)
    defaults = {name: it.default for name, it in parameters.items() if it.default is not it.empty}

    def call(*arguments: Any, **keywords: Any) -> Any:
        return function(**defaults | dict(zip(names, arguments, strict=False)) | keywords)

    return call
