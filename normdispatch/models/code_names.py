"""Read from a layer's bytecode what it may call, before it is run."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType

import paddle

from normdispatch.nn.class_swap import LayerClass

_NOT_FOLLOWED = sys.stdlib_module_names | {"numpy", "paddle"}


def names_in_forward(layer: paddle.nn.Layer, cls: LayerClass, through_modules: bool = False) -> Iterator[str]:
    """Yield the names that `cls.forward` uses, itself or through code outside Paddle.

    With `through_modules`, that includes the functions that it calls as members of a module or of another class.
    """
    pending = [_function(cls.forward)]
    seen: set[FunctionType] = set()
    while pending:
        function = pending.pop()
        if function is None or function in seen:
            continue
        seen.add(function)
        names = list(_code_names(function.__code__))
        yield from names
        if not _is_followed(function):
            continue
        scopes = [function.__globals__, vars(layer), *map(vars, cls.__mro__)]
        values = [scope[name] for scope in scopes for name in names if name in scope] + list(_closure(function))
        if any(_module_name(it).startswith("paddle.distributed") for it in values):
            yield "distributed"
        pending += map(_function, values)
        if through_modules:
            pending += (_function(member) for it in values for member in _members(it, names, []))


def _members(holder: object, names: list[str], outer: list[object]) -> Iterator[object]:
    if isinstance(holder, (ModuleType, type)) and _is_followed(holder) and not any(it is holder for it in outer):
        # A PyLayer's `apply` runs its `forward`.
        for name in [*names, "forward"] if "apply" in names else names:
            member = inspect.getattr_static(holder, name, None)
            yield member
            yield from _members(member, names, [*outer, holder])


def _function(value: object) -> FunctionType | None:
    """Return the plain function behind a method, a property, a partial or a decorator."""
    if isinstance(value, (MethodType, staticmethod, classmethod)):
        return _function(value.__func__)
    if isinstance(value, (property, functools.partial)):
        return _function(value.fget if isinstance(value, property) else value.func)
    function = inspect.unwrap(value) if isinstance(value, FunctionType) else None
    return function if isinstance(function, FunctionType) else None


def _closure(function: FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable may not be bound yet.
            yield cell.cell_contents


def _is_followed(value: object) -> bool:
    return _module_name(value).partition(".")[0] not in _NOT_FOLLOWED


def _module_name(value: object) -> str:
    if isinstance(value, ModuleType):
        return str(vars(value).get("__name__"))
    return str(value.__module__) if isinstance(value, (FunctionType, type)) else ""


def _code_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names + code.co_freevars
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_names(constant)
