"""The `vendor` and `paddle` backends: each accelerator's fused kernels, and Paddle's own, wherever they are safe."""

from __future__ import annotations

from collections.abc import Iterator

import normdispatch as nd

from ._entry import BACKEND
from ._system import System, accelerators


@nd.hookimpl
def normdispatch_kernels() -> Iterator[nd.Kernel | nd.Unavailable]:
    from ._kernels import kernels_of
    from ._stock import stock_kernels
    from .devices import vendors_of

    present, system = accelerators(), System.of_this_process()
    if not present:
        yield nd.Unavailable(BACKEND, "this Paddle has no accelerator")
    for device in ("cpu", *present):
        yield from stock_kernels(device, system)
    for device in present:
        vendors = vendors_of(device, system)
        if not vendors:
            yield nd.Unavailable(BACKEND, f"no fused kernel of {device} is known")
        for vendor in vendors:
            yield from kernels_of(vendor, system)
