"""Settings: read once from the environment, changed by `configure`, and scoped by `use_backends`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from normdispatch.dispatch.cache import plan_cache
from normdispatch.dispatch.contract import family
from normdispatch.dispatch.errors import SettingError
from normdispatch.dispatch.op import OPS
from normdispatch.dispatch.registry import inventory

_VERIFY_MODES = ("first", "always", "off")
_SWITCHES = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}
_MOST_THREADS = 1024


@dataclass(frozen=True)
class Settings:
    backends: tuple[str, ...] | None = None  # None: all of them, by priority
    disable: tuple[str, ...] = ()  # "backend" or "backend:op"
    strict: bool = False
    verify: str = "first"
    num_threads: int | None = None  # None: each backend decides


def _names(value: object, source: str) -> tuple[str, ...]:
    items: list[Any] = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(item, str) for item in items):
        raise TypeError(f"{source} takes backend names, not {value!r}")
    names = (":".join(part.strip() for part in name.split(":")) for item in items for name in item.lower().split(","))
    return tuple(dict.fromkeys(name for name in names if name))


def _backends(value: object, source: str) -> tuple[str, ...]:
    names = _names(value, source)
    if not names:
        raise SettingError(f"{source} needs at least one backend")
    return names


def _switch(value: object, source: str) -> bool:
    return _SWITCHES[_one_of(value, _SWITCHES, source)]


def _verify(value: object, source: str) -> str:
    return _one_of(value, _VERIFY_MODES, source)


def _thread_count(value: object, source: str) -> int:
    text = str(value).strip()
    if not text.isdecimal() or not 1 <= int(text) <= _MOST_THREADS:
        raise SettingError(f"{source} must be a whole number from 1 to {_MOST_THREADS}, not {value!r}")
    return int(text)


def _one_of(value: object, valid: Iterable[str], source: str) -> str:
    text = str(value).strip().lower()
    if text not in valid:
        raise SettingError(f"{source}: {value!r} is not one of {', '.join(valid)}")
    return text


_PARSERS: dict[str, Callable[[object, str], Any]] = {
    "backends": _backends,
    "disable": _names,
    "strict": _switch,
    "verify": _verify,
    "num_threads": _thread_count,
}

_current: Settings | None = None
backend_scope: ContextVar[tuple[str, ...] | None] = ContextVar("normdispatch_backends", default=None)


def _variable(field: str) -> str:
    return f"NORMDISPATCH_{field.upper()}"


def settings() -> Settings:
    """The process's settings. The environment is read on first use."""
    global _current
    if _current is None:
        texts = {field: os.environ.get(_variable(field), "").strip() for field in _PARSERS}
        _current = Settings(**{field: _PARSERS[field](text, _variable(field)) for field, text in texts.items() if text})
    return _current


def configure(earlier: Settings | None = None, /, **changes: Any) -> Settings:
    """Change `backends`, `disable`, `strict`, `verify` or `num_threads`; None restores a default.

    Returns the settings as they were, which `configure(earlier)` restores. A bad value changes nothing.
    """
    global _current
    previous = settings()
    if earlier is not None and not isinstance(earlier, Settings):
        raise TypeError(f"configure takes settings by keyword, or the Settings that it returned, not {earlier!r}")
    parsed = {}
    for field, value in (changes if earlier is None else vars(earlier) | changes).items():
        if field not in _PARSERS:
            raise TypeError(f"unknown setting {field!r}; the settings are {', '.join(_PARSERS)}")
        parsed[field] = getattr(Settings, field) if value is None else _PARSERS[field](value, field)
    check_names(Settings(**parsed), str)
    _current = replace(previous, **parsed)
    plan_cache.invalidate()
    return previous


def check_names(values: Settings, source_of: Callable[[str], str] = _variable) -> None:
    """Apart from parsing, since the environment may name a backend that the program registers later."""
    if values.backends or values.disable:
        for name in values.backends or ():
            _check_backend(name, source_of("backends"))
        for entry in values.disable:
            backend, colon, op = entry.partition(":")
            _check_backend(backend, source_of("disable"))
            if colon:
                _one_of(op, dict.fromkeys([*map(family, OPS), *OPS]), source_of("disable"))


def _check_backend(name: str, source: str) -> None:
    """A family that is off here cannot list its members, and one setting may serve several kinds of machine."""
    known = inventory()
    off = {entry.backend for entry in known.unavailable} - {family(kernel.backend) for kernel in known.kernels}
    if family(name) not in off:
        _one_of(name, known.backends, source)


@contextlib.contextmanager
def use_backends(*backends: str) -> Iterator[None]:
    """Allow only these backends, in this order, for this thread's calls and for their backward."""
    names = _backends(backends, "use_backends")
    check_names(Settings(backends=names), lambda field: "use_backends")
    with resumed_scope(names):
        yield


@contextlib.contextmanager
def resumed_scope(names: tuple[str, ...] | None) -> Iterator[None]:
    token = backend_scope.set(names)
    try:
        yield
    finally:
        backend_scope.reset(token)
