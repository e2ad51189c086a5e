"""The `cpu` backend of normdispatch: vectorised, threaded C++ kernels."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Iterator

import normdispatch as nd
from normdispatch.kit import Substitutes

from . import _ops
from ._devices import refuse_device
from ._library import load_failure
from ._settings import PoolUsage, Settings, configure, empty_pool, instruction_sets, pool_usage, settings
from ._threads import automatic_threads

__all__ = ["PoolUsage", "Settings", "configure", "empty_pool", "instruction_sets", "pool_usage", "settings"]


@nd.hookimpl
def normdispatch_kernels() -> Iterator[nd.Kernel | nd.Unavailable | Substitutes]:
    if load_failure:
        yield nd.Unavailable("cpu", load_failure)
        return

    for module in pkgutil.iter_modules(_ops.__path__, f"{_ops.__name__}."):
        yield from importlib.import_module(module.name).KERNELS
    from . import _native

    yield Substitutes(
        _native.offer(), lambda device: not refuse_device(device), lambda most: most or automatic_threads()
    )
