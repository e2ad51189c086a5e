"""The backend's own settings: the instruction set, the output pool and the host-memory devices."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass

import normdispatch as nd

from ._devices import checked_devices, claim_devices, claimed_devices
from ._library import load_failure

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
    """Kept for reuse; never more than `pool_mb`."""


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
    chosen = None if isa is None else _checked_isa(isa, "isa")
    claimed = None if devices is None else checked_devices(devices, "devices")
    if pool_mb is not None:
        if isinstance(pool_mb, bool) or not isinstance(pool_mb, int):
            raise TypeError(f"pool_mb must be an int, not {type(pool_mb).__name__}")
        if pool_mb < 0:
            raise nd.SettingError(f"pool_mb must be 0 or more, not {pool_mb}")
        _native.set_pool_limit(min(pool_mb * _MIB, sys.maxsize))
    if chosen is not None:
        _native.use_instruction_set(chosen)
    if claimed is not None:
        claim_devices(claimed)
        nd.configure()  # drops the choices that the dispatcher has cached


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


def _checked_isa(value: object, source: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{source} must be a str, not {type(value).__name__}")
    available = instruction_sets()
    name = value.strip().lower()
    if name == "auto":
        return available[0]
    if name not in available:
        raise nd.SettingError(f"{source} is {value!r}; valid on this machine: auto, {', '.join(available)}")
    return name


def _apply_environment() -> None:
    isa = os.environ.get("NORMDISPATCH_CPU_ISA", "").strip() or "auto"
    pool_mb = os.environ.get("NORMDISPATCH_CPU_POOL_MB", "").strip() or str(_DEFAULT_POOL_MB)
    if not pool_mb.isdecimal():
        raise nd.SettingError(f"NORMDISPATCH_CPU_POOL_MB is {pool_mb!r}; it must be a whole number of MiB, 0 or more")
    devices = checked_devices(os.environ.get("NORMDISPATCH_CPU_DEVICES", ""), "NORMDISPATCH_CPU_DEVICES")
    configure(isa=_checked_isa(isa, "NORMDISPATCH_CPU_ISA"), pool_mb=int(pool_mb))
    claim_devices(devices)


if not load_failure:
    _apply_environment()
