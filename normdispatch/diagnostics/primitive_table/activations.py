"""Activations."""

from __future__ import annotations

import math

import numpy as np

from normdispatch.diagnostics.primitive_table.row import (
    Function,
    Row,
    elementwise,
)
from normdispatch.dtypes import Array


def sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def softmax(x: Array) -> Array:
    powers = np.exp(x)
    return np.asarray(powers / powers.sum(-1, keepdims=True))


def _gelu(x: Array) -> Array:
    return np.asarray(x / 2 * (1 + np.vectorize(math.erf, otypes=[float])(x / math.sqrt(2))))


def _gelu_by_tanh(x: Array) -> Array:
    return np.asarray(x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))))


def _activation(name: str, op: str, expect: Function) -> Row:
    """Its values are wide enough to pass every bend, such as relu6's at 6."""
    return elementwise(name, op, "mn:wide", lambda p, x: getattr(p.nn.functional, name)(x), expect)


ROWS = (
    Row(
        "softmax",
        "softmax",
        "bhmn",
        lambda p, x: p.nn.functional.softmax(x),
        softmax,
        lambda g, y, x: (y * (g - (g * y).sum(-1, keepdims=True)),),
    ),
    Row(
        "log_softmax",
        "log_softmax",
        "bmn",
        lambda p, x: p.nn.functional.log_softmax(x),
        lambda x: np.log(softmax(x)),
        lambda g, y, x: (g - np.exp(y) * g.sum(-1, keepdims=True),),
    ),
    _activation("relu", "relu", lambda x: np.maximum(x, 0)),
    _activation("relu6", "relu6", lambda x: x.clip(0, 6)),
    _activation("leaky_relu", "leaky_relu", lambda x: np.maximum(x, x / 100)),
    _activation("elu", "elu", lambda x: np.where(x > 0, x, np.expm1(x))),
    _activation("gelu", "gelu", _gelu),
    elementwise("gelu by tanh", "gelu", "mn:wide", lambda p, x: p.nn.functional.gelu(x, True), _gelu_by_tanh),
    _activation("tanh", "tanh", np.tanh),
    _activation("sigmoid", "sigmoid", sigmoid),
    _activation("hardsigmoid", "hard_sigmoid", lambda x: (x / 6 + 0.5).clip(0, 1)),
    _activation("hardswish", "hard_swish", lambda x: x * (x / 6 + 0.5).clip(0, 1)),
    _activation("silu", "silu", lambda x: x * sigmoid(x)),
    _activation("swish", "swish", lambda x: x * sigmoid(x)),
    _activation("mish", "mish", lambda x: x * np.tanh(np.logaddexp(x, 0))),
    _activation("softplus", "softplus", lambda x: np.logaddexp(x, 0)),
    elementwise(
        "prelu",
        "prelu",
        "mn n",
        lambda p, x, slopes: p.nn.functional.prelu(x, slopes),
        lambda x, slopes: np.where(x > 0, x, x * slopes),
    ),
    elementwise(
        "swiglu",
        "swiglu",
        "mn mn",
        lambda p, gate, x: p.incubate.nn.functional.swiglu(gate, x),
        lambda gate, x: gate * sigmoid(gate) * x,
    ),
)
