"""The project's one table of tolerances.

An error is measured against a value's *scale*, the summed size of the terms that made it, so that
cancellation cannot make a sound result look wrong: |error| <= relative * scale + floor.
"""

from __future__ import annotations

from typing import NamedTuple


class Tolerance(NamedTuple):
    relative: float  # Our kernels are tested to this.
    guard: float  # The guard lets a value be this far off, since it looks for faults and not for another order of sums.
    systematic: float  # It lets many values be this far off in one direction, which rounding alone does not cause.
    floor: float  # Below this, the format underflows.


TOLERANCES = {
    "float64": Tolerance(1e-13, 1e-9, 1e-9, 1e-290),
    # A blocked sum, a square root and a few products take 16 units in the last place. A plain sum drifts one way.
    "float32": Tolerance(2e-6, 2e-4, 2e-4, 1e-30),
    # A half type gets one unit for an intermediate rounding that falls the other way, and half for the last.
    # A rounded factor shifts a whole row by half a unit, and TF32 truncates both operands to float16's bits.
    "float16": Tolerance(1.5 * 2.0**-10, 6 * 2.0**-10, 2 * 2.0**-10, 2.0**-23),
    "bfloat16": Tolerance(1.5 * 2.0**-7, 6 * 2.0**-7, 2.0**-7, 1e-30),
}


def tolerance(*dtypes: str | None) -> Tolerance:
    """The tolerance for a value that passed through all of these dtypes."""
    rows = [TOLERANCES[dtype] for dtype in dtypes if dtype in TOLERANCES] or [TOLERANCES["float64"]]
    return Tolerance(*map(max, zip(*rows, strict=True)))
