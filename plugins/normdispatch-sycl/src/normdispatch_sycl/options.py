"""Settings: read once from the environment, and changed by `configure`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import normdispatch as nd

BUILT_IN_DEVICES = ("cpu", "gpu", "gpu_pinned", "cuda", "dcu", "xpu", "xpu_pinned", "ipu")
_SWITCHES = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}


@dataclass(frozen=True)
class Settings:
    devices: tuple[str, ...] = ()  # that the user says are SYCL runtimes
    gpu_geometry: bool = False  # on a CPU device too, to test it there


def _devices(value: object, source: str) -> tuple[str, ...]:
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(item, str) for item in items):
        raise TypeError(f"{source} takes device names, not {value!r}")
    names = [part.strip().lower() for item in items for part in str(item).split(",") if part.strip()]
    for name in names:
        if ":" in name or name in BUILT_IN_DEVICES:
            raise nd.SettingError(f"{source} takes types of plug-in device, such as 'sycl', not {name!r}")
    return tuple(dict.fromkeys(names))


def _switch(value: object, source: str) -> bool:
    text = str(value).strip().lower()
    if text not in _SWITCHES:
        raise nd.SettingError(f"{source}: {value!r} is not one of {', '.join(_SWITCHES)}")
    return _SWITCHES[text]


_PARSERS: dict[str, Callable[[object, str], Any]] = {"devices": _devices, "gpu_geometry": _switch}
_current: Settings | None = None


def settings() -> Settings:
    global _current
    if _current is None:
        variables = {field: f"NORMDISPATCH_SYCL_{field.upper()}" for field in _PARSERS}
        given = {field: name for field, name in variables.items() if os.environ.get(name, "").strip()}
        _current = Settings(**{field: _PARSERS[field](os.environ[name], name) for field, name in given.items()})
    return _current


def configure(**changes: Any) -> Settings:
    """Change `devices` or `gpu_geometry`; None restores a default. Returns the settings as they were."""
    global _current
    if unknown := sorted(changes.keys() - _PARSERS.keys()):
        raise TypeError(f"unknown setting {unknown[0]!r}; the settings are {', '.join(_PARSERS)}")
    previous = settings()
    parsed = {f: getattr(Settings, f) if value is None else _PARSERS[f](value, f) for f, value in changes.items()}
    _current = replace(previous, **parsed)
    nd.configure()  # it makes normdispatch choose and prepare its kernels anew
    return previous
