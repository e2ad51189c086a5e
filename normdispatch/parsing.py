"""The one parser of settings, for normdispatch, its command line and its backends. Case and spaces never matter."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from normdispatch.errors import SettingError

# A parser gets a value and the name of its source, which its errors mention.
Parser = Callable[[Any, str], Any]

BUILT_IN_ACCELERATORS = ("gpu", "gpu_pinned", "cuda", "dcu", "xpu", "xpu_pinned", "ipu")

_SWITCHES = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}


def parse_names(value: object, source: str) -> tuple[str, ...]:
    """The distinct names in a string, or in several, with commas between them."""
    items: list[Any] = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(item, str) for item in items):
        raise TypeError(f"{source} takes names, not {value!r}")
    names = (":".join(part.strip() for part in name.split(":")) for name in ",".join(items).lower().split(","))
    return tuple(dict.fromkeys(name for name in names if name))


def parse_plugin_devices(value: object, source: str) -> tuple[str, ...]:
    """Types of device, none of which is an accelerator that is built into Paddle."""
    names = parse_names(value, source)
    for name in names:
        device, colon, _ = name.partition(":")
        if device in BUILT_IN_ACCELERATORS:
            raise SettingError(f"{source}: {device} is an accelerator of Paddle's own; name a plug-in device")
        if colon:
            raise SettingError(f"{source} takes device types without an id: {device!r}, not {name!r}")
    return names


def parse_choice(value: object, source: str, valid: Iterable[str]) -> str:
    text = str(value).strip().lower()
    if text not in valid:
        raise SettingError(f"{source}: {value!r} is not one of {', '.join(valid)}")
    return text


def parse_switch(value: object, source: str) -> bool:
    return _SWITCHES[parse_choice(value, source, _SWITCHES)]


def parse_count(value: object, source: str, lowest: int = 0, highest: int | None = None) -> int:
    text = str(value).strip()
    if not text.isdecimal() or int(text) < lowest or (highest is not None and int(text) > highest):
        bounds = f"{lowest} or more" if highest is None else f"from {lowest} to {highest}"
        raise SettingError(f"{source} must be a whole number, {bounds}, not {value!r}")
    return int(text)


def parse_environment(prefix: str, parsers: Mapping[str, Parser]) -> dict[str, Any]:
    """The settings whose variables, such as PREFIX_NUM_THREADS for num_threads, are set and not blank."""
    variables = {field: f"{prefix}_{field.upper()}" for field in parsers}
    texts = {field: os.environ.get(variable, "").strip() for field, variable in variables.items()}
    return {field: parsers[field](text, variables[field]) for field, text in texts.items() if text}


def parse_changes(changes: Mapping[str, Any], parsers: Mapping[str, Parser], defaults: object) -> dict[str, Any]:
    """The keywords of a `configure` function. None stands for the attribute of that name in `defaults`."""
    if unknown := [field for field in changes if field not in parsers]:
        raise TypeError(f"unknown setting {unknown[0]!r}; the settings are {', '.join(parsers)}")
    return {
        field: getattr(defaults, field) if value is None else parsers[field](value, field)
        for field, value in changes.items()
    }
