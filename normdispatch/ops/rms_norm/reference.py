"""RMSNorm in float64 NumPy over [rows, width]. It rounds only where the meaning of the op rounds."""

from __future__ import annotations

import numpy as np

from normdispatch.dispatch.dtypes import Array, round_values
from normdispatch.ops.estimates import ColumnSum, Estimate, magnitude


def inverse_rms(h: Array, epsilon: float) -> Array:
    result: Array = 1 / np.sqrt(np.mean(h * h, axis=-1, keepdims=True) + epsilon)
    return result


def add(x: Array, residual: Array, dtype: str) -> Estimate:
    total = round_values(x + residual, dtype)
    return Estimate(total, np.abs(total))


def forward(h: Array, factor: Array, bias: Array, epsilon: float, round_to: str | None) -> Estimate:
    normalised = _rounded(h * inverse_rms(h, epsilon), round_to)
    return Estimate(normalised * factor + bias, magnitude(normalised, round_to) * np.abs(factor) + np.abs(bias))


def input_gradient(grad: Array, h: Array, factor: Array, total_grad: Array, epsilon: float) -> Estimate:
    inverse = inverse_rms(h, epsilon)
    normalised, scaled = h * inverse, grad * factor
    products = scaled * normalised
    value = (scaled - normalised * products.mean(-1, keepdims=True)) * inverse
    scale = (np.abs(scaled) + np.abs(normalised) * np.abs(products).mean(-1, keepdims=True)) * inverse
    return Estimate(value + total_grad, scale + np.abs(total_grad))


def add_weight_gradient(total: ColumnSum, grad: Array, normalised: Array, round_to: str | None) -> None:
    normalised = _rounded(normalised, round_to)
    total.add(grad * normalised, np.abs(grad) * magnitude(normalised, round_to))


def _rounded(values: Array, dtype: str | None) -> Array:
    return values if dtype is None else round_values(values, dtype)
