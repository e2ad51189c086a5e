"""The kernels that exist: from entry points, collected once through pluggy, and from `register`."""

from __future__ import annotations

import functools
import importlib.metadata
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pluggy

from normdispatch.dispatch.cache import plan_cache
from normdispatch.dispatch.contract import (
    ANY_DEVICE,
    COMPOSED,
    HOST,
    PREPARE,
    PROJECT,
    STATE,
    Kernel,
    Substitutes,
    Unavailable,
    family,
)
from normdispatch.dispatch.op import OPS, Op
from normdispatch.errors import SettingError, describe_exception, printable
from normdispatch.verify import health
from normdispatch.verify.notices import warn_once


class _Hooks:
    @pluggy.HookspecMarker(PROJECT)
    def normdispatch_kernels(self) -> Iterable[Kernel | Unavailable]:
        """Yield the plugin's kernels, or an Unavailable for a backend that cannot run here."""
        raise NotImplementedError


@dataclass(frozen=True)
class Inventory:
    declared: tuple[Kernel, ...] = ()
    unavailable: tuple[Unavailable, ...] = ()
    broken_plugins: tuple[tuple[str, str], ...] = ()  # Each is an entry point's name, and the cause.
    registered: tuple[Kernel, ...] = ()  # These came from `register`.
    substitutes: Substitutes | None = None

    @functools.cached_property
    def kernels(self) -> tuple[Kernel, ...]:
        return tuple(kernel for kernel in self.declared if not _unknown_name(kernel))

    @functools.cached_property
    def skipped_kernels(self) -> tuple[tuple[Kernel, str], ...]:
        """Those for an op or a feature of a later release, with the cause. One for a user's op waits in silence."""
        causes = [(kernel, _unknown_name(kernel)) for kernel in self.declared]
        return tuple((kernel, cause) for kernel, cause in causes if cause and not may_be_defined_later(kernel.op))

    @property
    def backends(self) -> list[str]:
        """Every name that a setting may use. One for a backend that is off is no misspelling."""
        names = {kernel.backend for kernel in self.declared} | {entry.backend for entry in self.unavailable}
        names |= {name for name, _ in self.broken_plugins}
        forms = [f"{COMPOSED}.{name}" for op in OPS.values() for name in op.fallbacks.other_forms]
        return [*sorted(names | set(map(family, names))), COMPOSED, HOST, *forms]


_lock = threading.RLock()  # A plugin may call `register` while it is being imported.
_inventory = Inventory()
_loading_began = False
_loaded = False
_tried: set[tuple[str, str]] = set()
_replaceable: set[Kernel] = set()


def inventory(announce: Callable[[str], None] = lambda name: None) -> Inventory:
    """The first call loads the plugins, and gives `announce` the name of each. If that raises, it is skipped."""
    global _loading_began, _loaded
    if not _loaded:
        with _lock:
            if not _loading_began:
                _loading_began = True
                try:
                    _load_plugins(announce)
                    _loaded = True
                finally:
                    _loading_began = _loaded  # An interrupted load starts again.
                for name, cause in _inventory.broken_plugins:
                    warn_once(("plugin", name), f"skipped the plugin {name!r}: {cause}")
                for kernel, cause in _inventory.skipped_kernels:
                    warn_once(("kernel", kernel), f"skipped a kernel of the backend {kernel.backend!r}: {cause}")
    return _inventory


def register(kernel: Kernel) -> Kernel:
    """Add a kernel to this process."""
    with _lock:
        _check_kernel(kernel, [other for other in inventory().declared if other not in _replaceable])
        if reason := _unknown_name(kernel):
            raise ValueError(reason)
        for stale in [other for other in _inventory.registered if _duplicates(kernel, other)]:
            unregister(stale)
        _update(declared=(*_inventory.declared, kernel), registered=(*_inventory.registered, kernel))
    return kernel


def unregister(kernel: Kernel) -> None:
    """Remove a kernel from this process."""
    with _lock:
        if kernel not in inventory().declared:
            raise ValueError("kernel is not registered")
        _replaceable.discard(kernel)
        _update(
            declared=tuple(other for other in _inventory.declared if other is not kernel),
            registered=tuple(other for other in _inventory.registered if other is not kernel),
        )


def add_op(op: Op) -> None:
    """A definition that is run again, as in a notebook, replaces the one before, and so may its kernels."""
    with _lock:
        if (earlier := OPS.get(op.name)) is not None:
            if earlier.origin != op.origin:
                raise ValueError(f"the op name {op.name!r} is taken by {earlier.origin}")
            _replaceable.update(kernel for kernel in _inventory.registered if kernel.op == op.name)
            health.forget_health(op.name)
        OPS[op.name] = op
        _update()


def may_be_defined_later(op: str) -> bool:
    """Whether an unknown name is in a namespace such as "acme.", whose module may not have been imported yet."""
    ours = {family(name) for name, known in OPS.items() if known.origin.startswith(f"{PROJECT}.")}
    return op not in OPS and "." in op and family(op) not in ours


def _update(**changes: Any) -> None:
    global _inventory
    _inventory = replace(_inventory, **changes)
    plan_cache.invalidate()


def _load_plugins(announce: Callable[[str], None]) -> None:
    importlib.import_module(f"{PROJECT}._api")  # It defines the built-in ops, which are imported lazily.
    # Ours come first, so that a plugin cannot displace a built-in backend by taking its name.
    entry_points = importlib.metadata.entry_points(group=PROJECT)
    for entry in sorted(entry_points, key=lambda e: (e.dist is None or e.dist.name != PROJECT, e.name, e.value)):
        if (entry.name, entry.value) in _tried:
            continue
        try:
            announce(entry.name)
            _add_plugin(entry.load())
        except SettingError:
            raise
        except (Exception, SystemExit) as error:
            broken = (printable(entry.name).lower(), describe_exception(error))
            _update(broken_plugins=(*_inventory.broken_plugins, broken))
        _tried.add((entry.name, entry.value))


def load_plugin(module: str) -> None:
    """Import a plugin that is not installed: a module with the hook, or one that calls `register` or `op`."""
    with _lock:
        inventory()
        plugin = importlib.import_module(module)
        has_acted = _inventory.registered or any(
            op.origin.startswith((f"{module}:", f"{module}.")) for op in OPS.values()
        )
        if (hasattr(plugin, "normdispatch_kernels") or not has_acted) and module not in {value for _, value in _tried}:
            _add_plugin(plugin)
            _tried.add((module, module))


def _add_plugin(plugin: object) -> None:
    """Nothing is added if this raises. It gets a manager to itself, so that its failure cannot stop another's hook."""
    manager = pluggy.PluginManager(PROJECT)
    manager.add_hookspecs(_Hooks)
    manager.register(plugin)
    manager.check_pending()
    if not manager.hook.normdispatch_kernels.get_hookimpls():
        raise TypeError("it has no normdispatch_kernels function marked with @normdispatch.hookimpl")
    declared = [item for items in manager.hook.normdispatch_kernels() for item in items]
    taken = {kernel.backend for kernel in _inventory.kernels}
    kernels: list[Kernel] = []
    unavailable, substitutes = list(_inventory.unavailable), _inventory.substitutes
    for item in declared:
        if isinstance(item, Unavailable):
            unavailable.append(item)
        elif isinstance(item, Substitutes) and substitutes is None:
            substitutes = item
        else:
            _check_kernel(item, kernels)
            if item.backend in taken:
                raise ValueError(f"the backend name {item.backend!r} belongs to another plugin")
            kernels.append(item)
    _update(declared=(*_inventory.declared, *kernels), unavailable=tuple(unavailable), substitutes=substitutes)


def _check_kernel(kernel: Kernel, others: Sequence[Kernel]) -> None:
    if not isinstance(kernel, Kernel):
        raise TypeError(f"expected a normdispatch.Kernel, not {type(kernel).__name__}")
    if family(kernel.backend) in (COMPOSED, HOST):
        raise ValueError(f"the backend name {kernel.backend!r} is reserved")
    if any(_duplicates(kernel, other) for other in others):
        raise ValueError(f"the backend {kernel.backend!r} already has this {kernel.op} kernel")


def _unknown_name(kernel: Kernel) -> str | None:
    if kernel.op not in OPS:
        return f"unknown op {kernel.op!r}; the ops are {', '.join(OPS)}"
    known = OPS[kernel.op].signature.features | {PREPARE, STATE}
    if unknown := sorted(set(kernel.features) - known):
        return f"unknown feature {unknown[0]!r}; those of {kernel.op} are {', '.join(sorted(known))}"
    return None


def _duplicates(kernel: Kernel, other: Kernel) -> bool:
    """One backend may offer several kernels for a call, if they differ in priority or features."""
    devices = {*kernel.devices}, {*other.devices}
    return (
        (kernel.backend, kernel.op, kernel.priority) == (other.backend, other.op, other.priority)
        and kernel.features == other.features
        and bool(devices[0] & devices[1] or ANY_DEVICE in devices[0] | devices[1])
        and bool({*kernel.dtypes} & {*other.dtypes})
    )
