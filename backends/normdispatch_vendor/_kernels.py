"""From a vendor's entries to kernels of the plugin contract."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import normdispatch as nd

from . import _assembled
from ._entry import BACKEND, Entry, MissingError, Vendor
from ._layout import at_rank
from ._system import System

# These rank above the cpu backend, and below a plugin's default.
_PRIORITY, _ASSEMBLED_PRIORITY = 80, 60


def kernels_of(vendor: Vendor, system: System) -> Iterator[nd.Kernel | nd.Unavailable]:
    shared: dict[str, Any] = {"devices": [vendor.device], "tested_on": f"{vendor.tested_on} ({vendor.device})"}
    norms: list[tuple[Entry, Callable[..., Any]]] = []
    for position, entry in enumerate(vendor.entries):
        try:
            function = entry.load()
        except MissingError as error:
            yield nd.Unavailable(BACKEND, f"{entry.name} on {vendor.device}: {error}")
            continue
        if entry.op == "rms_norm":
            function = at_rank(function, entry.rank)
            norms.append((entry, function))
        priority = _PRIORITY - position
        yield entry.kernel(function, system, backend=BACKEND, dtypes=entry.dtypes, priority=priority, **shared)
    if norms:
        assembler = _assembled.Assembler(norms, system)
        yield nd.Kernel(
            "rms_norm",
            backend=f"{BACKEND}.composed",
            dtypes=_assembled.DTYPES,
            forward=assembler.prepare,
            features=["prepare", *_assembled.FEATURES],
            supports=assembler.refusal,
            priority=_ASSEMBLED_PRIORITY,
            differentiable=assembler.has_gradient,
            **shared,
        )
