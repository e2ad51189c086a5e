"""Calls of the C library that Python lacks."""

from __future__ import annotations

import ctypes
import os

_LIBC = ctypes.CDLL(None, use_errno=True) if os.name == "posix" else None


def call(name: str, *arguments: object) -> int:
    """Numbers go as longs, since `syscall` and `prctl` do not declare their types. A failure raises OSError."""
    converted = [
        os.fsencode(it) if isinstance(it, str) else ctypes.c_long(it) if isinstance(it, int) else it for it in arguments
    ]
    result: int = getattr(_LIBC, name)(*converted)
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result
