"""The mask ops in float64 NumPy over [rows, keys]. They round only where the meaning of the op rounds."""

from __future__ import annotations

import numpy as np

from normdispatch.dispatch.dtypes import LARGEST, Array, round_values
from normdispatch.ops.estimates import Estimate

# Paddle's softmax gives 1e-28 for anything smaller, and nobody needs such weights to six digits.
_SMALLEST_WEIGHT_OF_NOTE = 1e-12


def causal_keep(query_indices: Array, queries: int, keys: int) -> Array:
    """The last query sees the last key."""
    keep: Array = np.arange(keys) <= query_indices[:, None] + keys - queries
    return keep


def mask_add(scores: Array, addend: Array, keep: Array, dtype: str) -> Estimate:
    lowest = -LARGEST[dtype]
    total = np.where(keep, np.maximum(scores + addend, lowest), lowest)
    return Estimate(total, np.where(total == lowest, 0, np.abs(total)))


def mask_add_gradient(grad: Array, keep: Array) -> Estimate:
    kept = np.where(keep, grad, 0)
    return Estimate(kept, np.abs(kept))


def logits(scores: Array, addend: Array, keep: Array, scale: float, dtype: str, fused: bool = False) -> Array:
    """Rounded as `dtype` adds them: under a mask of -1e9, float32 keeps nothing of the scores."""
    scaled = scores * round_values(np.array(scale), dtype)
    return np.where(keep, round_values((scaled if fused else round_values(scaled, dtype)) + addend, dtype), -np.inf)


def softmax(logits: Array) -> Estimate:
    hidden = logits == -np.inf
    distance = np.where(hidden, 0, logits - logits.max(-1, keepdims=True))
    powers = np.where(hidden, 0, np.exp(distance))
    weights = np.where(hidden, 0, powers / powers.sum(-1, keepdims=True))
    # An exponent's rounding error grows with its size, and becomes a relative error of the power.
    return Estimate(weights, np.where(hidden, 0, weights * (1 - distance / 8) + _SMALLEST_WEIGHT_OF_NOTE))


def logits_gradient(grad: Array, weights: Array) -> Estimate:
    unused = weights == 0
    products = np.where(unused, 0, grad * weights)
    value = products - weights * products.sum(-1, keepdims=True)
    scale = np.abs(products) + weights * np.abs(products).sum(-1, keepdims=True)
    return Estimate(np.where(unused, 0, value), np.where(unused, 0, scale))
