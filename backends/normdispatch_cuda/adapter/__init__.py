"""The kernels of the plugin contract: each makes a plan for its signature, allocates, and hands over addresses."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import normdispatch as nd

from ..launch import DTYPES
from . import batch_norm, masks, row_norms

# The guard cannot catch a crash, so these rank below all of Paddle's own kernels until they have run on a GPU.
PRIORITY = 20
TESTED_ON = "a CPU emulation only: it is unproven on a GPU"


def _supports(call: nd.Call) -> nd.Refusal | None:
    tensors = {**call.inputs, **call.outputs}
    if any(spec.dtype == "float64" for name, spec in tensors.items() if name != "padding_mask"):
        return nd.Refusal("it computes in float32, and the call has a float64 tensor")
    return masks.refuse_mask(call)


def kernels(backend: str, device: str) -> Iterator[nd.Kernel]:
    kernel = functools.partial(
        nd.Kernel,
        backend=backend,
        devices=[device],
        dtypes=DTYPES,
        supports=_supports,
        priority=PRIORITY,
        tested_on=TESTED_ON,
    )
    for op, (forward, backward, features) in (row_norms.OPS | masks.OPS | batch_norm.OPS).items():
        yield kernel(op, forward=forward, backward=backward, features=["prepare", *features])
