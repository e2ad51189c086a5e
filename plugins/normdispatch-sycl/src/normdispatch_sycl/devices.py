"""Which devices have a `sycl::queue*` for a stream. A wrong guess would crash, so nothing is guessed."""

from __future__ import annotations

import ctypes
import functools
import os
from pathlib import Path

from .options import BUILT_IN_DEVICES, settings

_MARKER = "normdispatch_sycl_device"
_KNOWN = ("intel_gpu",)


@functools.cache
def _self_declared() -> frozenset[str]:
    """A SYCL runtime declares itself by exporting a function that returns its device type."""
    folder, names = os.environ.get("CUSTOM_DEVICE_ROOT"), set()
    for path in Path(folder).glob("*.so") if folder else ():
        try:
            marker = getattr(ctypes.CDLL(str(path), os.RTLD_NOLOAD | os.RTLD_LAZY), _MARKER)
        except (OSError, AttributeError):
            continue
        marker.restype = ctypes.c_char_p
        names.add((marker() or b"").decode(errors="replace").lower())
    return frozenset(names)


def must_wait(device: str) -> bool:
    """The events of `intel_gpu` do nothing, and it frees memory at once, since its own kernels end with a wait."""
    return device == "intel_gpu"


def refuse_device(device: str) -> str | None:
    if device in BUILT_IN_DEVICES:
        return f"runs on SYCL plug-in devices, not on {device}"
    if device in (*_KNOWN, *settings().devices) or device in _self_declared():
        return None
    return (
        f"{device} is not known to be a SYCL runtime; if its stream is a sycl::queue* and its tensors are USM, "
        "name it in NORMDISPATCH_SYCL_DEVICES or normdispatch_sycl.configure(devices=...)"
    )
