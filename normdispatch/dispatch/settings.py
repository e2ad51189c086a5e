"""Settings are read once from the environment, changed by `configure`, and scoped by `use_backends`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from normdispatch.dispatch.cache import plan_cache
from normdispatch.dispatch.contract import family
from normdispatch.dispatch.op import OPS
from normdispatch.dispatch.registry import inventory, may_be_defined_later
from normdispatch.errors import SettingError
from normdispatch.parsing import (
    Parser,
    parse_changes,
    parse_choice,
    parse_count,
    parse_environment,
    parse_names,
    parse_switch,
)

_PREFIX = "NORMDISPATCH"
DEVICE, CPU = (
    "device",
    "cpu",
)  # Under `enable`, these are the backends of Paddle's own kernels and of their substitutes.


@dataclass(frozen=True)
class Settings:
    backends: tuple[str, ...] | None = None  # None allows all of them, by priority.
    disable: tuple[str, ...] = ()  # Each is "backend" or "backend:op".
    strict: bool = False
    verify: str = "periodic"
    num_threads: int | None = None  # None lets each backend decide.


def _parse_backends(value: object, source: str) -> tuple[str, ...]:
    names = parse_names(value, source)
    if not names:
        raise SettingError(f"{source} needs at least one backend")
    return names


_PARSERS: dict[str, Parser] = {
    "backends": _parse_backends,
    "disable": parse_names,
    "strict": parse_switch,
    "verify": functools.partial(parse_choice, valid=("periodic", "first", "always", "off")),
    "num_threads": functools.partial(parse_count, lowest=1, highest=1024),
}

_current: Settings | None = None
# Each is told of new settings before they hold, and may refuse them.
listeners: list[Callable[[Settings], None]] = []


def settings() -> Settings:
    """The process's settings. The environment is read on first use."""
    global _current
    if _current is None:
        _current = Settings(**parse_environment(_PREFIX, _PARSERS))
    return _current


def configure(earlier: Settings | None = None, /, **changes: Any) -> Settings:
    """Change `backends`, `disable`, `strict`, `verify` or `num_threads`; None restores a default.

    Returns the settings as they were, which `configure(earlier)` restores. A bad value changes nothing.
    """
    global _current
    previous = settings()
    if earlier is not None and not isinstance(earlier, Settings):
        raise TypeError(f"configure takes settings by keyword, or the Settings that it returned, not {earlier!r}")
    parsed = parse_changes(changes if earlier is None else vars(earlier) | changes, _PARSERS, Settings)
    check_names(Settings(**parsed), str)
    changed = replace(previous, **parsed)
    for listener in listeners:
        listener(changed)
    _current = changed
    plan_cache.invalidate()
    return previous


def check_names(values: Settings, source_of: Callable[[str], str] = lambda field: f"{_PREFIX}_{field.upper()}") -> None:
    """This is apart from parsing, since the environment may name a backend that the program registers later."""
    for name in values.backends or ():
        _check_backend(name, source_of("backends"))
    for entry in values.disable:
        backend, colon, op = entry.partition(":")
        if backend == DEVICE or (
            backend == CPU and op.startswith("paddle.")
        ):  # Only `enable` knows the names of Paddle's kernels.
            continue
        _check_backend(backend, source_of("disable"))
        if colon and not may_be_defined_later(op):
            parse_choice(op, source_of("disable"), dict.fromkeys([*map(family, OPS), *OPS]))


def _check_backend(name: str, source: str) -> None:
    """A family that is off here cannot list its members, and one setting may serve several kinds of machine."""
    known = inventory()
    off = {entry.backend for entry in known.unavailable} - {family(kernel.backend) for kernel in known.kernels}
    if family(name) not in off:
        parse_choice(name, source, known.backends)


class Scope(NamedTuple):
    """What holds for this thread's calls. It is part of each plan's key, so a cached call asks nothing of it."""

    backends: tuple[str, ...] | None = None
    make_plan: Callable[..., Any] | None = None  # `explain` and the diagnostics put a subclass of Plan here.


current_scope: ContextVar[Scope | None] = ContextVar("normdispatch_scope", default=None)


def scope() -> Scope:
    return current_scope.get() or Scope()


@contextlib.contextmanager
def scoped(**changes: Any) -> Iterator[None]:
    changed = scope()._replace(**changes)
    token = current_scope.set(changed if any(changed) else None)
    try:
        yield
    finally:
        current_scope.reset(token)


@contextlib.contextmanager
def use_backends(*backends: str) -> Iterator[None]:
    """Allow only these backends, in this order, for this thread's calls and for their backward."""
    names = _parse_backends(backends, "use_backends")
    check_names(Settings(backends=names), lambda field: "use_backends")
    with scoped(backends=names):
        yield
