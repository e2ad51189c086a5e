"""The project's one table of tolerances.

An error is measured against a value's *scale*, the summed size of the terms that made it, so that
cancellation cannot make a sound result look wrong: |error| <= relative * scale + floor.
"""

from __future__ import annotations

from typing import NamedTuple


class Tolerance(NamedTuple):
    relative: float  # what our kernels are tested to
    guard: float  # what the guard lets pass: it looks for broken kernels, not for another order of summation
    floor: float  # below this, the format underflows


TOLERANCES = {
    "float64": Tolerance(1e-13, 1e-9, 1e-290),
    # About 16 units in the last place, for a blocked sum, a square root and a few products.
    "float32": Tolerance(2e-6, 2e-4, 1e-30),
    # Half types: one unit for an intermediate rounding that falls the other way, and half for the last.
    "float16": Tolerance(1.5 * 2.0**-10, 6 * 2.0**-10, 2.0**-23),
    "bfloat16": Tolerance(1.5 * 2.0**-7, 6 * 2.0**-7, 1e-30),
}


def tolerance(*dtypes: str | None) -> Tolerance:
    """The tolerance for a value that passed through all of these dtypes."""
    rows = [TOLERANCES[dtype] for dtype in dtypes if dtype in TOLERANCES]
    return Tolerance(*map(max, zip(*rows, strict=True)))
