"""The `paddle` backend: Paddle's own norm kernels, on any device that registers them, known to us or not."""

from __future__ import annotations

import math
from collections.abc import Iterator

import normdispatch as nd

from ._batch_norm import batch_norm
from ._entry import FLOAT64, NARROW, Entry
from ._limits import Limit, first_input
from ._norms import group_norm, layer_norm
from ._system import System
from .devices import vendors_of

BACKEND = "paddle"

# This is below our kernels that have run on their hardware, and above those that have not.
_PRIORITY = 30
_DTYPES = *NARROW, FLOAT64
_TESTED_ON = "x86-64 CPUs (layer_norm), and otherwise a stand-in device only"

_CPU_LIMITS = [
    Limit("on cpu a tiny epsilon magnifies its mean's error", lambda call, system: call.options["epsilon"] < 1e-6),
    Limit("on cpu its sums drift on rows of over 1,024", lambda call, system: first_input(call).shape[-1] > 1024),
    Limit(
        "on cpu its parameters' gradients drift over many rows",
        lambda call, system: call.needs_grad and math.prod(first_input(call).shape[:-1]) > 1024,
    ),
]


def stock_entries(device: str, system: System) -> list[Entry]:
    if device == "cpu":  # The variance of its GroupNorm and its batch norm cancels under a large mean.
        return [layer_norm(_DTYPES, _CPU_LIMITS, centre_first=True)]
    # A kernel that a vendor lists must not escape that vendor's limits here.
    vendors = vendors_of(device, system)
    listed = {entry.name for vendor in vendors for entry in (*vendor.entries, *vendor.stock)}
    general = layer_norm(_DTYPES), group_norm(_DTYPES), *batch_norm(NARROW, has_sums=True)
    return [*(it for vendor in vendors for it in vendor.stock), *(it for it in general if it.name not in listed)]


def stock_kernels(device: str, system: System) -> Iterator[nd.Kernel]:
    for entry in stock_entries(device, system):
        if dtypes := [dtype for dtype in entry.dtypes if system.has_kernel(entry.name, device, dtype)]:
            yield entry.kernel(
                entry.load(),
                system,
                backend=BACKEND,
                devices=[device],
                dtypes=dtypes,
                priority=_PRIORITY,
                tested_on=_TESTED_ON,
            )
