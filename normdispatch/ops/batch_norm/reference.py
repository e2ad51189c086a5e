"""Batch norm's local steps in float64 NumPy, over [values, channels]."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from normdispatch.dispatch.dtypes import Array
from normdispatch.ops.estimates import ColumnSum, Estimate

# A mean is itself rounded, so each distance from it carries an error of this share of the tolerance.
_MEAN_ROUNDING = 0.1


class Moments(NamedTuple):
    values: int  # per channel
    mean: Array
    variance: Array


def merge(counts: Array, means: Array, variances: Array) -> tuple[Array, Array]:
    """The mean and variance of several batches together, from the spread within each and that between them."""
    shares = counts / counts.sum()
    mean = shares @ means
    distances = means - mean
    return mean, shares @ variances + shares @ np.square(distances, out=distances)


def moments(blocks: Iterable[Array]) -> tuple[Estimate, Estimate]:
    mean, variance = merge(*map(np.array, zip(*map(_of_block, blocks), strict=True)))
    size, spread = np.abs(mean), np.sqrt(variance)
    return Estimate(mean, size + spread), Estimate(variance, variance + _MEAN_ROUNDING * size * spread + 1e-7 * size**2)


def _of_block(block: Array) -> Moments:
    shifted = block - block[0]  # NumPy adds rows one after another, which drifts under a large mean
    return Moments(len(block), block[0] + shifted.mean(0), shifted.var(0))


def normalised(x: Array, mean: Array, variance: Array, epsilon: float) -> Estimate:
    inverse = 1 / np.sqrt(variance + epsilon)
    return Estimate((x - mean) * inverse, (np.abs(x - mean) + _MEAN_ROUNDING * np.abs(mean)) * inverse)


def normalise(n: Estimate, weight: Array, bias: Array) -> Estimate:
    return Estimate(n.value * weight + bias, n.scale * np.abs(weight) + np.abs(bias))


def sums(blocks: Iterable[tuple[Estimate, Array]], channels: int) -> tuple[Estimate, Estimate]:
    """Each block is (normalised x, gradient)."""
    dweight, dbias = ColumnSum(channels), ColumnSum(channels)
    for n, grad in blocks:
        dweight.add(grad * n.value, np.abs(grad) * n.scale)
        dbias.add(grad)
    return dweight.estimate(), dbias.estimate()


def input_gradient(n: Estimate, grad: Array, factor: Array, mean_dweight: Array, mean_dbias: Array) -> Estimate:
    """`factor` is weight / sqrt(variance + epsilon)."""
    value = factor * (grad - mean_dbias - n.value * mean_dweight)
    return Estimate(value, np.abs(factor) * (np.abs(grad) + np.abs(mean_dbias) + n.scale * np.abs(mean_dweight)))


def running(old: Array, new: Array, momentum: float) -> Estimate:
    terms = old * momentum, new * (1 - momentum)
    return Estimate(terms[0] + terms[1], np.abs(terms[0]) + np.abs(terms[1]))
