"""The `cpu` backend of normdispatch: vectorised, threaded C++ kernels."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Iterator

import normdispatch as nd

from . import _ops
from ._library import load_failure
from ._settings import PoolUsage, Settings, configure, empty_pool, instruction_sets, pool_usage, settings

__all__ = ["PoolUsage", "Settings", "configure", "empty_pool", "instruction_sets", "pool_usage", "settings"]


@nd.hookimpl
def normdispatch_kernels() -> Iterator[nd.Kernel | nd.Unavailable]:
    if load_failure:
        yield nd.Unavailable("cpu", load_failure)
        return

    for module in pkgutil.iter_modules(_ops.__path__, f"{_ops.__name__}."):
        yield from importlib.import_module(module.name).KERNELS
