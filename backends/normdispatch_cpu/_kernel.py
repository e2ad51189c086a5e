"""What all of this backend's kernels declare and refuse alike."""

from __future__ import annotations

import platform
from collections.abc import Callable
from typing import Any

import normdispatch as nd

from ._devices import refuse_device

FLOATS = ("float32", "float64", "float16", "bfloat16")

# The NEON kernels have never run on hardware, so they rank below Paddle's own.
_PRIORITY = 50 if platform.machine().lower() in ("x86_64", "amd64") else 20

Prepare = Callable[[nd.Call], Callable[..., Any]]


def cpu_kernel(
    op: str, forward: Prepare, backward: Prepare | None, features: list[str], mixes_float64: Callable[[nd.Call], bool]
) -> nd.Kernel:
    def supports(call: nd.Call) -> nd.Refusal | None:
        if refusal := refuse_device(call.device):
            return refusal
        if mixes_float64(call):
            return nd.Refusal("float64 is mixed with a narrower dtype; use float64 throughout, or not at all")
        return None

    return nd.Kernel(
        op,
        backend="cpu",
        devices=["*"],  # which of them keep tensors in host memory is a setting, so `supports` decides
        dtypes=FLOATS,
        forward=forward,
        backward=backward,
        priority=_PRIORITY,
        supports=supports,
        features=["prepare", *features],
        tested_on="x86-64 hardware with AVX2 and with AVX-512; NEON under emulation only",
    )
