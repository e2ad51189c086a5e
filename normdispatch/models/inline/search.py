"""Find the Paddle ops that a layer's code can reach, without running it."""

import contextlib
import dis
import functools
import inspect
import sys
from collections.abc import Iterable
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import paddle

from normdispatch.models.inline.rewriting import nested_code

PRODUCTS = frozenset({"matmul", "bmm", "mm", "einsum"})
# Code that watches a step's gradient needs that step in the graph.
GRADIENT_HOOKS = frozenset({"register_hook", "retain_grads"})
_NOT_FOLLOWED = frozenset({"paddle", "normdispatch", "numpy", *sys.stdlib_module_names})


def package_of(function: Any) -> str:
    """This looks at the function's globals, because functools.wraps copies `__module__` to a wrapper."""
    module = function.__globals__.get("__name__") if isinstance(function, FunctionType) else function.__module__
    return str(module).partition(".")[0]


def model_code(callee: Any) -> tuple[FunctionType, tuple[Any, ...]] | None:
    """Return the function that calling `callee` runs, and the arguments that are bound to it.

    This is None for Paddle's own functions, and for a layer, which is patched by itself.
    """
    function: object
    bound: tuple[Any, ...]
    if isinstance(callee, MethodType):
        function, bound = callee.__func__, (callee.__self__,)
    elif isinstance(callee, FunctionType):
        function, bound = callee, ()
    else:
        function, bound = getattr(type(callee), "__call__", None), (callee,)  # noqa: B004
    if not isinstance(function, FunctionType):
        return None
    # Paddle's MultiHeadAttention is a model's code, and a subclass reaches it through super().forward.
    is_forward = function.__name__ == "forward" and bound and isinstance(bound[0], paddle.nn.MultiHeadAttention)
    return (function, bound) if is_forward or package_of(function) not in _NOT_FOLLOWED else None


def ops_reached(function: FunctionType, owners: Iterable[object]) -> frozenset[str]:
    """Return the names of Paddle's functions and attributes that `function` or its helpers mention.

    A helper is found by its name, among the function's globals and closure, and the attributes of `owners`.
    """
    found: set[str] = set()
    places, pending, seen = list(owners), [function], {function}
    while pending:
        current = pending.pop()
        names = _names(current.__code__)
        found |= names & {*PRODUCTS, *GRADIENT_HOOKS, "softmax", "weight"}
        for member in _members(current, names, places):
            if code := model_code(member):
                places += [it for it in code[1] if not any(it is place for place in places)]
                pending += [] if code[0] in seen else [code[0]]
                seen.add(code[0])
            elif isinstance(member, paddle.nn.Softmax):
                found.add("softmax")
            elif inspect.isroutine(member) and (getattr(member, "__module__", None) or "").startswith("paddle."):
                found.add(member.__name__)
    return frozenset(found)


@functools.cache
def _names(code: CodeType) -> frozenset[str]:
    names = {name for it in nested_code(code) for name in it.co_names}
    instructions = (step for it in nested_code(code) for step in dis.get_instructions(it))
    has_operator = any(step.argrepr in ("@", "@=") or "MATRIX_MULTIPLY" in step.opname for step in instructions)
    return frozenset(names | {"matmul"} if has_operator else names)


def _members(function: FunctionType, names: frozenset[str], owners: list[object]) -> list[Any]:
    members = [function.__globals__[name] for name in names if name in function.__globals__]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # A closure variable may not be bound yet.
            members.append(cell.cell_contents)
    modules = [it for it in members if isinstance(it, ModuleType)]
    for module in modules:
        attributes = [vars(module)[name] for name in names if name in vars(module)]
        modules += (it for it in attributes if isinstance(it, ModuleType) and it not in modules)
        members += attributes
    for owner in owners:
        held = getattr(owner, "__dict__", {})
        members += (scope[name] for scope in (held, held.get("_sub_layers", {})) for name in names if name in scope)
        members += _methods(owner, names if "super" in names else names - {"forward"})
    # A sublayer's own forward is patched by itself, but its other methods run as part of this one.
    sublayers = [it for it in members if isinstance(it, paddle.nn.Layer)]
    return members + [method for it in sublayers for method in _methods(it, names - {"forward"})]


def _methods(owner: object, names: frozenset[str]) -> list[Any]:
    """Each class counts, since super() reaches a method that a subclass has overridden."""
    members = (vars(cls)[name] for cls in type(owner).__mro__ for name in names if name in vars(cls))
    return [it.__get__(owner) for it in members if isinstance(it, FunctionType | staticmethod | classmethod)]
