"""The `cpu` backend of normdispatch: vectorised, threaded C++ kernels."""

from __future__ import annotations

from collections.abc import Iterator

import normdispatch as nd

from ._library import load_failure
from ._settings import PoolUsage, Settings, configure, empty_pool, instruction_sets, pool_usage, settings

__all__ = ["PoolUsage", "Settings", "configure", "empty_pool", "instruction_sets", "pool_usage", "settings"]


@nd.hookimpl
def normdispatch_kernels() -> Iterator[nd.Kernel | nd.Unavailable]:
    if load_failure:
        yield nd.Unavailable("cpu", load_failure)
        return

    from . import _batch_norm, _masks, _rms_norm

    yield from _rms_norm.KERNELS
    yield from _masks.KERNELS
    yield from _batch_norm.KERNELS
