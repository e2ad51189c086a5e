"""The kernels that exist: from entry points, collected once through pluggy, and from `register`."""

from __future__ import annotations

import importlib.metadata
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import pluggy

from normdispatch.dispatch.cache import plan_cache
from normdispatch.dispatch.contract import ANY_DEVICE, PROJECT, Kernel, Unavailable, family
from normdispatch.dispatch.errors import SettingError, describe_exception, printable
from normdispatch.dispatch.notices import warn_once
from normdispatch.dispatch.op import OPS, PREPARE, STATE

COMPOSED = "composed"
HOST = "host"


class _Hooks:
    @pluggy.HookspecMarker(PROJECT)
    def normdispatch_kernels(self) -> Iterable[Kernel | Unavailable]:
        """Yield the plugin's kernels, or an Unavailable for a backend that cannot run here."""
        raise NotImplementedError


@dataclass(frozen=True)
class Inventory:
    kernels: tuple[Kernel, ...] = ()
    unavailable: tuple[Unavailable, ...] = ()
    skipped_kernels: tuple[tuple[Kernel, str], ...] = ()  # with the cause
    broken_plugins: tuple[tuple[str, str], ...] = ()  # entry point's name, cause
    registered: tuple[Kernel, ...] = ()  # those of `kernels` that came from `register`

    @property
    def backends(self) -> list[str]:
        """Every name that a setting may use. One for a backend that is off is no misspelling."""
        names = {kernel.backend for kernel in self.kernels} | {entry.backend for entry in self.unavailable}
        names |= {name for name, _ in self.broken_plugins} | {kernel.backend for kernel, _ in self.skipped_kernels}
        forms = [f"{COMPOSED}.{name}" for op in OPS.values() for name in op.other_composed_forms]
        return [*sorted(names | set(map(family, names))), COMPOSED, HOST, *forms]


_lock = threading.RLock()  # a plugin may call `register` while it is being imported
_inventory = Inventory()
_loading_began = False
_loaded = False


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
                    _loading_began = _loaded  # an interrupted load starts again
                for name, cause in _inventory.broken_plugins:
                    warn_once(("plugin", name), f"skipped the plugin {name!r}: {cause}")
                for kernel, cause in _inventory.skipped_kernels:
                    warn_once(("kernel", kernel), f"skipped a kernel of the backend {kernel.backend!r}: {cause}")
    return _inventory


def register(kernel: Kernel) -> Kernel:
    """Add a kernel to this process."""
    with _lock:
        _check_kernel(kernel, inventory().kernels)
        _update(replace(_inventory, kernels=(*_inventory.kernels, kernel), registered=(*_inventory.registered, kernel)))
    return kernel


def unregister(kernel: Kernel) -> None:
    """Remove a kernel from this process."""
    with _lock:
        if kernel not in inventory().kernels:
            raise ValueError("kernel is not registered")
        kernels, registered = (
            tuple(other for other in group if other is not kernel)
            for group in (_inventory.kernels, _inventory.registered)
        )
        _update(replace(_inventory, kernels=kernels, registered=registered))


def _update(new: Inventory) -> None:
    global _inventory
    _inventory = new
    plan_cache.invalidate()


_tried: set[tuple[str, str]] = set()


def _load_plugins(announce: Callable[[str], None]) -> None:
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
            _update(replace(_inventory, broken_plugins=(*_inventory.broken_plugins, broken)))
        _tried.add((entry.name, entry.value))


def load_plugin(module: str) -> None:
    """Import a plugin that is not installed: a module with the hook, or one that calls `register`."""
    with _lock:
        inventory()
        plugin = importlib.import_module(module)
        has_registered = bool(_inventory.registered) and not hasattr(plugin, "normdispatch_kernels")
        if not has_registered and module not in {value for _, value in _tried}:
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
    unavailable, skipped = list(_inventory.unavailable), list(_inventory.skipped_kernels)
    for item in declared:
        if isinstance(item, Unavailable):
            unavailable.append(item)
        elif isinstance(item, Kernel) and (reason := _unknown_name(item)):
            skipped.append((item, reason))  # it may be meant for a later release, and the others still work here
        else:
            _check_kernel(item, kernels)
            if item.backend in taken:
                raise ValueError(f"the backend name {item.backend!r} belongs to another plugin")
            kernels.append(item)
    added = (*_inventory.kernels, *kernels)
    _update(replace(_inventory, kernels=added, unavailable=tuple(unavailable), skipped_kernels=tuple(skipped)))


def _check_kernel(kernel: Kernel, others: Sequence[Kernel]) -> None:
    if not isinstance(kernel, Kernel):
        raise TypeError(f"expected a normdispatch.Kernel, not {type(kernel).__name__}")
    if reason := _unknown_name(kernel):
        raise ValueError(reason)
    if family(kernel.backend) in (COMPOSED, HOST):
        raise ValueError(f"the backend name {kernel.backend!r} is reserved")
    if any(_duplicates(kernel, other) for other in others):
        raise ValueError(f"the backend {kernel.backend!r} already has this {kernel.op} kernel")


def _unknown_name(kernel: Kernel) -> str | None:
    if kernel.op not in OPS:
        return f"unknown op {kernel.op!r}; the ops are {', '.join(OPS)}"
    known = OPS[kernel.op].features | {PREPARE, STATE}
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
