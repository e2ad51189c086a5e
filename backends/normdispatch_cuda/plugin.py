"""The entry point. It loads nothing of CUDA unless Paddle itself is built for it."""

from __future__ import annotations

from collections.abc import Iterator

import paddle

import normdispatch as nd

from . import releases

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
    release = releases.release_for(paddle.version.cuda())
    try:
        from . import compiler, driver
    except ImportError as error:
        return f"{error}; {release.advice}"
    try:
        supported, _ = driver.driver_version()
    except Exception as error:  # each release of the bindings has its own type for a missing library
        return f"no working NVIDIA driver for CUDA {release.major}: {error}"
    if supported < release.major:
        return f"it needs a driver for CUDA {release.major}, and this one is for {supported}; update the driver"
    try:
        releases.preload(release)
        installed, _ = compiler.version()
    except Exception as error:
        return f"NVRTC {release.major} did not load; {release.advice}: {error}"
    if installed > supported:
        return f"NVRTC is of CUDA {installed}, and the driver only of {supported}; {release.advice}"
    return None
