"""Dtypes by name. Names hash and compare ten times faster than Paddle's dtype objects, and need no Paddle."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

HALVES = ("float16", "bfloat16")
FLOATS = ("float32", "float64", *HALVES)

LARGEST = {
    "float64": float(np.finfo(np.float64).max),
    "float32": float(np.finfo(np.float32).max),
    "float16": float(np.finfo(np.float16).max),
    "bfloat16": (2 - 2.0**-7) * 2.0**127,
}

_ALIASES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}


def dtype_name(dtype: object) -> str:
    """The name of a Paddle dtype (eager or traced), a NumPy dtype or a string."""
    if isinstance(dtype, type) and issubclass(dtype, np.generic):
        dtype = np.dtype(dtype)
    name = str(dtype).strip().lower().rpartition(".")[2]
    return _ALIASES.get(name, name)


def float_dtype_name(dtype: object, argument: str) -> str:
    name = dtype_name(dtype)
    if name not in FLOATS:
        raise TypeError(f"{argument} must be one of {', '.join(FLOATS)}, not {dtype!r}")
    return name


def promote(first: str, second: str) -> str:
    return first if first == second else compute_dtype(first, second)


def compute_dtype(*dtypes: str | None) -> str:
    return "float64" if "float64" in dtypes else "float32"


def round_values(values: Array, dtype: str) -> Array:
    """The nearest values that `dtype` can hold, ties to even, as float64.

    ml_dtypes will not do for bfloat16, because its releases for NumPy 1 round a float64 twice.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        if dtype != "bfloat16":
            return values.astype(dtype).astype(np.float64)
        spacing = np.exp2(np.maximum(np.frexp(values)[1], -125) - 8.0)
        rounded: Array = (np.rint(values / spacing) * spacing).astype(np.float32).astype(np.float64)
        return rounded


def widen(stored: Array) -> Array:
    """Float64 values of an array that came from Paddle, which hands over bfloat16 as uint16 bits."""
    if stored.dtype == np.uint16:
        stored = np.asarray(stored.astype(np.uint32) << 16, np.uint32).view(np.float32)
    with np.errstate(invalid="ignore"):
        return stored.astype(np.float64)


def narrow(values: Array, dtype: str) -> Array:
    """The array that Paddle reads as `values` in `dtype`."""
    if dtype != "bfloat16":
        with np.errstate(over="ignore"):
            return values.astype(dtype)
    bits = np.asarray(round_values(values, dtype), np.float32).view(np.uint32)
    return np.asarray(bits >> 16, np.uint16)
