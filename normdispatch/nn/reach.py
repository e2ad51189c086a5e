"""Read from a function's bytecode what it and its helpers may do, without running them."""

import contextlib
import dis
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import paddle

_NOT_FOLLOWED = frozenset({"paddle", "normdispatch", "numpy", *sys.stdlib_module_names})


@dataclass
class Reach:
    names: set[str] = field(default_factory=set)  # The code mentions these, and calls functions that have them.
    members: dict[str, Any] = field(default_factory=dict)  # This has what each name stands for, where that is known.
    functions: list[FunctionType] = field(default_factory=list)  # These are the function and the helpers followed.
    instructions: set[str] = field(default_factory=set)  # A comparison stands here as its sign, such as "<".


def package_of(function: Any) -> str:
    return module_of(function).partition(".")[0]


def module_of(function: Any) -> str:
    """This looks at the function's globals, because functools.wraps copies `__module__` to a wrapper."""
    return str((getattr(function, "__globals__", None) or {}).get("__name__") or getattr(function, "__module__", ""))


def is_followed(value: object) -> bool:
    """Return whether a module, class, function or instance belongs to a model, and not to Paddle, NumPy or Python."""
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] not in _NOT_FOLLOWED
    return not isinstance(value, type | FunctionType) or package_of(value) not in _NOT_FOLLOWED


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
    return (function, bound) if is_forward or is_followed(function) else None


def reach(function: Any, owners: Iterable[object] = (), follows: Callable[[FunctionType], bool] = bool) -> Reach:
    """A helper is found by its name, among the function's globals and closure, and the attributes of `owners`."""
    found, places = Reach(), list(owners)
    pending = [it for it in (function, getattr(function, "__wrapped__", None)) if isinstance(it, FunctionType)]
    seen = set(pending)
    while pending:
        current = pending.pop()
        names, instructions = _contents(current.__code__)
        found.functions.append(current)
        found.names |= names
        found.instructions |= instructions
        for name, member in _members(current, names, places):
            found.members[name] = member = member.func if isinstance(member, functools.partial) else member
            if inspect.isroutine(member) or isinstance(member, paddle.nn.Softmax):
                found.names.add(getattr(member, "__name__", "softmax"))
            if (code := model_code(member)) and follows(code[0]):
                places += [it for it in code[1] if not any(it is place for place in places)]
                pending += [] if code[0] in seen else [code[0]]
                seen.add(code[0])
    return found


@functools.cache
def may_assign(attributes: tuple[str, ...], *lineage: Any) -> bool:
    """Return whether any function but a constructor, in the modules of these classes, assigns to one."""
    classes = list(filter(is_followed, lineage))
    scopes = [*classes, *filter(None, (sys.modules.get(it.__module__) for it in classes))]
    scopes += [it for scope in scopes for it in vars(scope).values() if isinstance(it, type)]
    members = (it for scope in filter(is_followed, scopes) for it in vars(scope).values())
    functions = (inspect.unwrap(it) for it in members if isinstance(it, FunctionType) and it.__name__ != "__init__")
    codes = (code for it in functions if isinstance(it, FunctionType) for code in nested_code(it.__code__))
    steps = (step for it in codes if not set(attributes).isdisjoint(it.co_names) for step in dis.get_instructions(it))
    return any(it.opname == "STORE_ATTR" and it.argval in attributes for it in steps)


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


@functools.cache
def _contents(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    steps = [step for it in nested_code(code) for step in dis.get_instructions(it)]
    names = {name for it in nested_code(code) for name in it.co_names}
    names |= {"matmul" for step in steps if step.argrepr in ("@", "@=") or "MATRIX_MULTIPLY" in step.opname}
    instructions = {step.argval if step.opname == "COMPARE_OP" else step.opname for step in steps}
    instructions |= {
        "STORE_GLOBAL" for step in steps if step.opname == "STORE_DEREF" and step.argval in code.co_freevars
    }
    return frozenset(names), frozenset(instructions)


def _members(function: FunctionType, names: frozenset[str], owners: list[object]) -> list[tuple[str, Any]]:
    def among(scope: Any) -> list[tuple[str, Any]]:
        return [(name, scope[name]) for name in names if name in scope]

    members = among(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # A closure variable may not be bound yet.
            members.append((name, cell.cell_contents))
    for owner in owners:
        held = getattr(owner, "__dict__", {})
        members += (it for scope in ("_parameters", "_buffers", "_sub_layers") for it in among(held.get(scope, {})))
        members += among(held) + _methods(owner, names if "super" in names else names - {"forward"})
    # A sublayer's own forward is patched by itself, but its other methods run as part of this one.
    holders = [it for _, it in members if not inspect.isroutine(it) and not isinstance(it, paddle.Tensor)]
    for holder in holders:
        inside = among(getattr(holder, "__dict__", {}))
        holders += (it for _, it in inside if isinstance(it, ModuleType) and not any(it is seen for seen in holders))
        members += [(name, it.__func__ if isinstance(it, staticmethod | classmethod) else it) for name, it in inside]
        members += _methods(holder, names - {"forward"})
    return members


def _methods(owner: object, names: frozenset[str]) -> list[tuple[str, Any]]:
    """Each class counts, since super() reaches a method that a subclass has overridden."""
    members = [(name, vars(cls)[name]) for cls in type(owner).__mro__ for name in names if name in vars(cls)]
    functions = ((name, it.fget if isinstance(it, property) else it) for name, it in members)
    kinds = FunctionType, staticmethod, classmethod
    return [(name, it.__get__(owner) if isinstance(it, kinds) else it) for name, it in functions]
