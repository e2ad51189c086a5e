"""What is installed, as plain data, and the choice of devices, ops and dtypes among it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from normdispatch.diagnostics.children import Children, Job, StartError
from normdispatch.dispatch.contract import ANY_DEVICE, family
from normdispatch.dispatch.dtypes import FLOATS, dtype_name
from normdispatch.dispatch.errors import SettingError
from normdispatch.ops.suites import SUITES

Names = str | Iterable[Any] | None  # one, several, several with commas between them, or None for all


@dataclass(frozen=True)
class Plugin:
    name: str
    distribution: str
    problem: str | None  # why it was skipped


@dataclass(frozen=True)
class Backend:
    name: str
    offers: tuple[tuple[str, str, str], ...]  # device type, op, dtype
    tested_on: str
    problems: tuple[str, ...]
    skipped_kernels: int = 0

    def declares(self, device: str, op: str | None = None, dtype: str | None = None) -> bool:
        return any(
            kind in (device_type(device), ANY_DEVICE) and op in (None, name, family(name)) and dtype in (None, taken)
            for kind, name, taken in self.offers
        )


@dataclass(frozen=True)
class Machine:
    versions: dict[str, str]
    variables: dict[str, str]  # those set that change what runs
    devices: tuple[str, ...]
    plugins: tuple[Plugin, ...]
    backends: tuple[Backend, ...]

    def choose_devices(self, names: Names) -> list[str]:
        """A type stands for its first card, and None for the first card of every type."""
        first_cards = {device_type(device): device for device in reversed(self.devices)}
        if names is None:
            return [device for device in self.devices if device in first_cards.values()]
        chosen = _choose(names, list(dict.fromkeys([*self.devices, *first_cards])), "device")
        return list(dict.fromkeys(first_cards.get(name, name) for name in chosen))


def device_type(device: str) -> str:
    return device.partition(":")[0]


def choose_ops(names: Names) -> list[str]:
    of_family = {family(op): op for op in SUITES}
    return _choose(None if names is None else [of_family.get(name, name) for name in _split(names)], list(SUITES), "op")


def choose_dtypes(names: Names) -> list[str]:
    return _choose(None if names is None else map(dtype_name, _split(names)), FLOATS, "dtype")


def _split(names: Any) -> list[str]:
    items = names if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    return [part.strip().lower() for item in items for part in str(item).split(",") if part.strip()]


def _choose(names: Names, valid: Sequence[str], what: str) -> list[str]:
    chosen = list(valid) if names is None else _split(names)
    if not chosen:
        raise SettingError(f"{what} names nothing; choose from {', '.join(valid)}")
    if unknown := [name for name in chosen if name not in valid]:
        raise SettingError(f"{what}: {unknown[0]!r} is not one of {', '.join(valid)}")
    return [name for name in valid if name in chosen]


def survey_machine(children: Children) -> Machine:
    (outcome,) = children.run("Starting Paddle", [Job("normdispatch.diagnostics.probes.survey:survey_job", {})])
    if outcome.failure:
        raise StartError(f"could not list the devices and plugins: {outcome.detail}")
    found = outcome.value
    backends = (
        Backend(
            it["name"], tuple(map(tuple, it["offers"])), it["tested_on"], tuple(it["problems"]), it["skipped_kernels"]
        )
        for it in found["backends"]
    )
    plugins = tuple(Plugin(**it) for it in found["plugins"])
    return Machine(found["versions"], found["variables"], tuple(found["devices"]), plugins, tuple(backends))
