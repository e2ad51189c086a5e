"""Loads the native module, which an install without a compiler does not have."""

from __future__ import annotations

import importlib


def _load() -> str | None:
    name = f"{__package__}._native"
    try:
        importlib.import_module(name)
    except ImportError as error:
        if isinstance(error, ModuleNotFoundError) and error.name == name:
            return (
                "its C++ kernels were not built; install GCC or Clang and Python's headers, then reinstall normdispatch"
            )
        return f"its C++ kernels do not load ({error}); reinstall normdispatch from source on this machine"
    return None


load_failure = _load()
"""This says why there are no kernels and how to get them. It is None if they loaded."""
