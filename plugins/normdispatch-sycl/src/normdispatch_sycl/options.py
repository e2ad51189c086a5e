"""Settings: read once from the environment, and changed by `configure`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import normdispatch as nd
from normdispatch.kit import BUILT_IN_ACCELERATORS, parse_changes, parse_environment, parse_plugin_devices, parse_switch

BUILT_IN_DEVICES = ("cpu", *BUILT_IN_ACCELERATORS)


@dataclass(frozen=True)
class Settings:
    devices: tuple[str, ...] = ()  # The user says that these are SYCL runtimes.
    gpu_geometry: bool = False  # This uses the geometry for GPUs on a CPU device too, to test it there.


def _parse_devices(value: object, source: str) -> tuple[str, ...]:
    if "cpu" in (names := parse_plugin_devices(value, source)):
        raise nd.SettingError(f"{source} takes types of plug-in device, such as 'sycl', not 'cpu'")
    return names


_PARSERS: dict[str, Any] = {"devices": _parse_devices, "gpu_geometry": parse_switch}
_current: Settings | None = None


def settings() -> Settings:
    global _current
    if _current is None:
        _current = Settings(**parse_environment("NORMDISPATCH_SYCL", _PARSERS))
    return _current


def configure(**changes: Any) -> Settings:
    """Change `devices` or `gpu_geometry`; None restores a default. Returns the settings as they were."""
    global _current
    previous = settings()
    _current = replace(previous, **parse_changes(changes, _PARSERS, Settings))
    nd.configure()  # This makes normdispatch choose and prepare its kernels anew.
    return previous
