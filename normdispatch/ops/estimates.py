"""Reference values that know their scale, which is what a tolerance is relative to."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from normdispatch.dtypes import Array

_SMALLEST_NORMAL_FLOAT16 = 2.0**-14


class Estimate(NamedTuple):
    value: Array
    scale: Array  # This is the summed size of the terms behind each value.


def magnitude(values: Array, rounded_to: str | None) -> Array:
    """A float16 rounding error stops shrinking where the format's normal numbers end."""
    result: Array = np.maximum(np.abs(values), _SMALLEST_NORMAL_FLOAT16 if rounded_to == "float16" else 0)
    return result


def in_range(values: Array) -> Array:
    """Where products of three values may overflow float32, NaN says that there is no verdict to give."""
    return np.where(np.abs(values) < 1e12, values, np.nan)


def inverse_spread(variance: Array, epsilon: float) -> Array:
    """Where the squares may underflow float32, NaN says that there is no verdict to give."""
    return in_range(1 / np.sqrt(variance + epsilon))


def centred(x: Array, mean: Array, inverse: Array) -> Estimate:
    """(x - mean) * inverse, for a mean that the kernel computed and rounded, with errors of its own size and x's."""
    value = (x - mean) * inverse
    return Estimate(value, np.abs(value) + 0.1 * np.abs(mean) * inverse + 0.25)


def silu(z: Array) -> tuple[Estimate, Estimate]:
    """Its value and its slope. An exponent's rounding error becomes a relative error of the power."""
    share = np.exp(-np.logaddexp(0, -z))
    growth = 1 + np.maximum(-z, 0) / 8
    slope = Estimate(share * (1 + z * (1 - share)), share * (1 + np.abs(z)) * growth)
    return Estimate(z * share, np.abs(z) * share * growth), slope


def sum_estimate(total: Array, sizes: Array, squares: Array) -> Estimate:
    """From the sums of some terms, of their sizes, and of their squared sizes."""
    # Rounding errors add up like a random walk. Against the plain sum of sizes, even zeros would pass.
    return Estimate(total, np.abs(total) + np.sqrt(squares) + 1e-3 * sizes)


class ColumnSum:
    """Sums over rows that arrive a block at a time."""

    def __init__(self, columns: int) -> None:
        self._total, self._sizes, self._squares = np.zeros((3, columns))

    def add(self, terms: Array, sizes: Array | None = None) -> None:
        sizes = np.abs(terms) if sizes is None else sizes
        self._total += terms.sum(0)
        self._sizes += sizes.sum(0)
        self._squares += (sizes * sizes).sum(0)

    def estimate(self) -> Estimate:
        return sum_estimate(self._total, self._sizes, self._squares)
