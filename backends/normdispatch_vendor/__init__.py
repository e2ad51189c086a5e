"""The `vendor` backend of normdispatch: each accelerator's own fused kernels, wherever they are safe."""

from __future__ import annotations

from collections.abc import Iterator

import normdispatch as nd

from ._entry import BACKEND
from ._system import System, accelerators


@nd.hookimpl
def normdispatch_kernels() -> Iterator[nd.Kernel | nd.Unavailable]:
    present = accelerators()
    if not present:
        yield nd.Unavailable(BACKEND, "this Paddle has no accelerator")
        return

    from ._kernels import kernels_of
    from .devices import vendors_of

    system = System.of_this_process()
    for device in present:
        vendors = vendors_of(device, system)
        if not vendors:
            yield nd.Unavailable(BACKEND, f"no fused kernel of {device} is known")
        for vendor in vendors:
            yield from kernels_of(vendor, system)
