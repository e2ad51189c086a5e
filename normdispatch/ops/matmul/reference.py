"""A matrix product in float64 NumPy."""

from __future__ import annotations

import numpy as np

from normdispatch.dispatch.dtypes import Array
from normdispatch.ops.estimates import Estimate, sum_estimate


def product(a: Array, b: Array) -> Estimate:
    return sum_estimate(a @ b, np.abs(a) @ np.abs(b), (a * a) @ (b * b))
