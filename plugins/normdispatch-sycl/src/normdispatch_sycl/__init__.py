"""The `sycl` backend of normdispatch: SYCL kernels on a Paddle plug-in device's own queue and memory."""

from __future__ import annotations

from collections.abc import Iterator

import normdispatch as nd

from . import batch_norm, masks, row_norms
from .devices import refuse_device
from .library import DTYPES, load_failure
from .options import Settings, configure, settings

__all__ = ["Settings", "configure", "settings"]


def _supports(call: nd.Call) -> nd.Refusal | None:
    if reason := refuse_device(call.device) or load_failure():
        return nd.Refusal(reason)
    if any(spec.dtype == "float64" for name, spec in {**call.inputs, **call.outputs}.items() if name != "padding_mask"):
        return nd.Refusal("it computes in float32, and the call has a float64 tensor")
    return None


@nd.hookimpl
def normdispatch_kernels() -> Iterator[nd.Kernel]:
    settings()  # This makes a misspelt variable an error at once.
    for op, (forward, backward, features) in (row_norms.OPS | masks.OPS | batch_norm.OPS).items():
        yield nd.Kernel(
            op,
            backend="sycl",
            devices=["*"],  # which of them are SYCL runtimes is a setting, so `supports` decides
            dtypes=DTYPES,
            forward=forward,
            backward=backward,
            features=["prepare", *features],
            priority=20,  # These have never run on a GPU, so they rank below Paddle's own.
            supports=_supports,
            tested_on="an OpenCL CPU device only, never on a GPU",
        )
