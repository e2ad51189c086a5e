"""The backend's own settings: the instruction set, the output pool and the host-memory devices."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import normdispatch as nd
from normdispatch.kit import parse_changes, parse_choice, parse_count, parse_environment, parse_plugin_devices

from ._devices import claim_devices, claimed_devices
from ._library import load_failure
from ._machine import cache_sizes, memory_caps

if not load_failure:
    from . import _native

_MIB = 1 << 20
_DEFAULT_POOL_MB = 512


@dataclass(frozen=True)
class Settings:
    isa: str
    pool_mb: int
    devices: tuple[str, ...]


@dataclass(frozen=True)
class PoolUsage:
    used_bytes: int
    """Held by live tensors and running kernels."""
    idle_bytes: int
    """Kept for reuse; never more than `pool_mb`, and less under a memory cap."""


def instruction_sets() -> tuple[str, ...]:
    """The instruction sets that run on this machine, best first; none without the native module."""
    return () if load_failure else tuple(_native.instruction_sets())


def settings() -> Settings:
    """The settings in force."""
    _require_native()
    _, _, limit_bytes = _native.pool_usage()
    return Settings(isa=_native.active_instruction_set(), pool_mb=limit_bytes // _MIB, devices=claimed_devices())


def configure(*, isa: str | None = None, pool_mb: int | None = None, devices: Iterable[str] | None = None) -> None:
    """Change settings for the whole process. One left at None keeps its value.

    Args:
        isa: "auto", or one of `instruction_sets()`.
        pool_mb: how many MiB of freed outputs to keep for reuse; 0 keeps none.
        devices: the plug-in devices, besides `custom_cpu`, that are synchronous and keep their tensors in host
            memory. The kernels then run on those too. Naming any other device crashes the process.
    """
    _require_native()
    if pool_mb is not None and (isinstance(pool_mb, bool) or not isinstance(pool_mb, int)):
        raise TypeError(f"pool_mb must be an int, not {type(pool_mb).__name__}")
    given = {"isa": isa, "pool_mb": pool_mb, "devices": devices}
    _apply(parse_changes({field: value for field, value in given.items() if value is not None}, _PARSERS, None))
    if devices is not None:
        nd.configure()  # This drops the choices that the dispatcher has cached.


def pool_usage() -> PoolUsage:
    """How much memory the pool has handed out, and how much it keeps idle."""
    used_bytes, idle_bytes, _ = (0, 0, 0) if load_failure else _native.pool_usage()
    return PoolUsage(used_bytes, idle_bytes)


def empty_pool() -> None:
    """Return the pool's idle memory to the system. Live tensors are not affected."""
    if not load_failure:
        _native.empty_pool()


def _require_native() -> None:
    if load_failure:
        raise RuntimeError(f"the cpu backend is unavailable: {load_failure}")


def _parse_isa(value: object, source: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{source} must be a str, not {type(value).__name__}")
    name = parse_choice(value, source, ("auto", *instruction_sets()))
    return instruction_sets()[0] if name == "auto" else name


_PARSERS: dict[str, Any] = {"isa": _parse_isa, "pool_mb": parse_count, "devices": parse_plugin_devices}


def _apply(values: dict[str, Any]) -> None:
    if "pool_mb" in values:
        _native.set_pool_limit(min(values["pool_mb"] * _MIB, sys.maxsize))
    if "isa" in values:
        _native.use_instruction_set(values["isa"])
    if "devices" in values:
        claim_devices(values["devices"])


def _apply_environment() -> None:
    defaults = {"isa": instruction_sets()[0], "pool_mb": _DEFAULT_POOL_MB, "devices": ()}
    _apply(defaults | parse_environment("NORMDISPATCH_CPU", _PARSERS))


def _describe_machine() -> None:
    found, (second_level, last_level) = cache_sizes(), _native.cache_sizes()
    _native.set_cache_sizes(found.get(2, second_level), found.get(3, last_level))
    _native.watch_cgroups(memory_caps())


if not load_failure:
    _describe_machine()
    _apply_environment()
