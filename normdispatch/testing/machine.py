"""What is installed, as plain data, and the choice of devices, ops and dtypes among it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from normdispatch.dispatch.contract import ANY_DEVICE, Kernel, family
from normdispatch.dtypes import FLOATS, dtype_name
from normdispatch.errors import SettingError
from normdispatch.parsing import parse_choice, parse_names
from normdispatch.testing.suites import Catalogue, op_and_dtype

Names = str | Iterable[Any] | None  # It is one name, several, several with commas between them, or None for all.
Cases = dict[tuple[str, str], list[str]]  # These are the names of cases, by op and dtype.


@dataclass(frozen=True)
class Plugin:
    name: str
    distribution: str
    problem: str | None  # This says why it was skipped.


@dataclass(frozen=True)
class DeclaredKernel:
    key: str  # Every process gives a kernel the same key, and no two kernels of a device share one.
    op: str
    name: str
    devices: tuple[str, ...]
    dtypes: tuple[str, ...]


def key_of(kernel: Kernel) -> str:
    return " ".join([kernel.backend, kernel.op, str(kernel.priority), *kernel.dtypes, *sorted(kernel.features)])


@dataclass(frozen=True)
class Backend:
    name: str
    offers: tuple[tuple[str, str, str], ...]  # Each is a device type, an op and a dtype.
    tested_on: str
    problems: tuple[str, ...]
    skipped_kernels: int = 0
    kernels: tuple[DeclaredKernel, ...] = ()

    def declares(self, device: str, op: str | None = None, dtype: str | None = None) -> bool:
        return any(
            kind in (device_type(device), ANY_DEVICE) and op in (None, name, family(name)) and dtype in (None, taken)
            for kind, name, taken in self.offers
        )


@dataclass(frozen=True)
class Machine:
    versions: dict[str, str]
    variables: dict[str, str]  # These are the ones that are set and that change what runs.
    devices: tuple[str, ...]
    plugins: tuple[Plugin, ...]
    backends: tuple[Backend, ...]

    def choose_devices(self, names: Names) -> list[str]:
        return choose_devices(self.devices, names)


def choose_devices(devices: Sequence[str], names: Names) -> list[str]:
    """A type stands for its first device, and None for the first of every type."""
    first_ids = {device_type(device): device for device in reversed(devices)}
    if names is None:
        return [device for device in devices if device in first_ids.values()]
    chosen = _choose(_split(names), list(dict.fromkeys([*devices, *first_ids])), "device")
    return list(dict.fromkeys(first_ids.get(name, name) for name in chosen))


def asks_for_cpu(names: Names) -> bool:
    """Every machine has one, so this needs no survey."""
    return names is None or "cpu" in _split(names)


def device_type(device: str) -> str:
    return device.partition(":")[0]


def choose_cases(catalogue: Catalogue, op: Names, dtype: Names, for_report: bool = False) -> Cases:
    """A family's name stands for its ops."""
    asked = None if op is None else _split(op)
    expanded = asked and [it for name in asked for it in [it for it in catalogue if name in (it, family(it))] or [name]]
    ops, dtypes = _choose(expanded, list(catalogue), "op"), choose_dtypes(dtype)
    cases: Cases = {(op, dtype): [] for op in ops for dtype in dtypes}
    for listing in map(catalogue.__getitem__, ops):
        for name in listing.in_report if for_report else listing.cases:
            cases.get(op_and_dtype(name), []).append(name)
    return {key: names for key, names in cases.items() if names}


def choose_dtypes(names: Names) -> list[str]:
    return _choose(None if names is None else list(map(dtype_name, _split(names))), FLOATS, "dtype")


def _split(names: Any) -> list[str]:
    """A dtype may be given as an object, so each item is first made text."""
    items = names if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    return list(parse_names([str(item) for item in items], ""))


def _choose(names: Sequence[str] | None, valid: Sequence[str], what: str) -> list[str]:
    if names is not None and not names:
        raise SettingError(f"{what} names nothing; choose from {', '.join(valid)}")
    chosen = {parse_choice(name, what, valid) for name in names or valid}
    return [name for name in valid if name in chosen]
