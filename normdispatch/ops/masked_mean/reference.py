"""masked_mean in float64 NumPy, over values that arrive a block at a time."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from normdispatch.dispatch.dtypes import Array
from normdispatch.ops.estimates import ColumnSum, Estimate


def forward(blocks: Iterable[tuple[Array, Array]]) -> Estimate:
    """Each block is (values, keep), of one shape."""
    total, count = ColumnSum(1), 0
    for values, keep in blocks:
        total.add(values[keep][:, None])
        count += int(keep.sum())
    value, scale = total.estimate()
    return Estimate(value / max(count, 1), scale / max(count, 1))


def backward(grad: Array, keep: Array, count: int) -> Estimate:
    gradient = np.where(keep, grad / max(count, 1), 0)
    return Estimate(gradient, np.abs(gradient))
