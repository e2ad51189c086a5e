"""Paddle's own norms, which an unpatched model runs."""

from __future__ import annotations

from typing import Any

import numpy as np

from normdispatch.diagnostics.primitive_table.row import (
    Function,
    Row,
)
from normdispatch.dtypes import Array

_EPSILON = 1e-5  # This is Paddle's default.
_GROUPS = 2


def _along_channels(vector: Array, x: Array) -> Array:
    return vector.reshape(-1, *[1] * (x.ndim - 2))


def _summed_by_channel(values: Array) -> Array:
    return np.asarray(values.sum((0, *range(2, values.ndim))))


def _norm(name: str, inputs: str, run: Function, mean: Function) -> Row:
    """Axis 1 holds the channels. `mean` averages the values that are normalised together, and broadcasts to them."""

    def standardised(x: Array) -> tuple[Array, Array]:
        centred = x - mean(x)
        deviation = np.sqrt(mean(centred**2) + _EPSILON)
        return centred / deviation, deviation

    def expect(x: Array, weight: Array, bias: Array) -> Array:
        return np.asarray(standardised(x)[0] * _along_channels(weight, x) + _along_channels(bias, x))

    def gradients(g: Array, y: Array, x: Array, weight: Array, bias: Array) -> tuple[Array, ...]:
        (unit, deviation), scaled = standardised(x), g * _along_channels(weight, x)
        dx = (scaled - mean(scaled) - unit * mean(scaled * unit)) / deviation
        return dx, _summed_by_channel(g * unit), _summed_by_channel(g)

    return Row(name, name, inputs, run, expect, gradients)


def _group_mean(x: Array) -> Array:
    means = x.reshape(len(x), _GROUPS, -1).mean(-1)
    return np.asarray(means.repeat(x.shape[1] // _GROUPS, 1)[..., None, None])


def _batch_norm_in_training(p: Any, x: Any, weight: Any, bias: Any) -> Any:
    mean, variance = (p.to_tensor(np.ones(x.shape[1], np.float32)) for _ in range(2))
    return p.nn.functional.batch_norm(x, mean, variance, weight, bias, training=True)


def _batch_norm_in_inference(x: Array, *vectors: Array) -> Array:
    mean, variance, weight, bias = (_along_channels(vector, x) for vector in vectors)
    return np.asarray((x - mean) / np.sqrt(variance + _EPSILON) * weight + bias)


ROWS = (
    _norm(
        "layer_norm",
        "mn n n",
        lambda p, x, weight, bias: p.nn.functional.layer_norm(x, x.shape[-1:], weight, bias),
        lambda x: x.mean(-1, keepdims=True),
    ),
    _norm("batch_norm", "bcyx c c", _batch_norm_in_training, lambda x: x.mean((0, 2, 3), keepdims=True)),
    Row(
        "batch_norm in inference",
        "batch_norm",
        "bcyx c c:positive c c",
        lambda p, *tensors: p.nn.functional.batch_norm(*tensors),
        _batch_norm_in_inference,
    ),
    _norm(
        "group_norm",
        "bcyx c c",
        lambda p, x, weight, bias: p.nn.functional.group_norm(x, _GROUPS, weight=weight, bias=bias),
        _group_mean,
    ),
    _norm(
        "instance_norm",
        "bcyx c c",
        lambda p, x, weight, bias: p.nn.functional.instance_norm(x, weight=weight, bias=bias),
        lambda x: x.mean((2, 3), keepdims=True),
    ),
    Row(
        "p_norm",
        "p_norm",
        "mn",
        lambda p, x: p.linalg.vector_norm(x, 2, -1),
        lambda x: np.linalg.norm(x, axis=-1),
        lambda g, y, x: ((g / y)[:, None] * x,),
    ),
)
