"""The entry point. It loads nothing of CUDA unless Paddle itself is built for it."""

from __future__ import annotations

from collections.abc import Iterator

import paddle

import normdispatch as nd

BACKEND = "cuda"


@nd.hookimpl
def normdispatch_kernels() -> Iterator[nd.Kernel | nd.Unavailable]:
    if reason := _reason_to_be_off():
        yield nd.Unavailable(BACKEND, reason)
        return

    from .adapter import kernels

    yield from kernels(BACKEND, "gpu")


def _reason_to_be_off() -> str | None:
    if not paddle.is_compiled_with_cuda() or paddle.is_compiled_with_rocm():
        return "this Paddle is not built for NVIDIA's CUDA"
    try:
        from . import compiler, driver
    except ImportError as error:
        return f"{error}; install normdispatch[cuda12] or normdispatch[cuda13], to match Paddle's CUDA"
    try:
        supported = driver.driver_version()
    except Exception as error:  # each release of the bindings has its own type for a missing library
        return f"no working NVIDIA driver: {error}"
    try:
        installed = compiler.version()
    except Exception as error:
        return f"NVRTC did not load; install normdispatch[cuda12] or normdispatch[cuda13]: {error}"
    if installed[0] > supported[0]:
        return f"NVRTC is of CUDA {installed[0]}, and the driver only of {supported[0]}; install normdispatch[cuda12]"
    return None
