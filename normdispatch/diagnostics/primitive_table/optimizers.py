"""The optimizers' kernels. Their rate is about 1, so that a wrong step shows beside the weight."""

from __future__ import annotations

from typing import Any

import numpy as np

from normdispatch.diagnostics.primitive_table.row import (
    Row,
    kernel,
)
from normdispatch.dtypes import Array

_BETA1, _BETA2, _EPSILON, _DECAY = 0.75, 0.875, 1e-8, 0.125
_ADAM_INPUTS = "mn mn 1:positive mn mn:positive 1:fraction 1:fraction"


def _sgd(p: Any, weight: Any, grad: Any, rate: Any) -> Any:
    from normdispatch._paddle.tensors import sgd_step  # It imports Paddle.

    return sgd_step(weight, rate, grad)


def _run_momentum(p: Any, weight: Any, grad: Any, velocity: Any, rate: Any) -> tuple[Any, ...]:
    kernel(p, "momentum_", weight, grad, velocity, rate, None, _BETA1, False, "l2_decay", _DECAY, False, 1.0)
    return weight, velocity


def _momentum(weight: Array, grad: Array, velocity: Array, rate: Array) -> tuple[Array, ...]:
    velocity = _BETA1 * velocity + grad + _DECAY * weight
    return weight - rate * velocity, velocity


def _adam(name: str, decay: float, *decay_arguments: Any) -> Row:
    def run(p: Any, weight: Any, grad: Any, rate: Any, first: Any, second: Any, *powers: Any) -> tuple[Any, ...]:
        tensors = weight, grad, rate, first, second, None, *powers, None, None
        kernel(p, f"{name}_", *tensors, _BETA1, _BETA2, _EPSILON, *decay_arguments, False, 1000, False, False, False)
        return weight, first, second, *powers

    def expect(
        weight: Array, grad: Array, rate: Array, first: Array, second: Array, *powers: Array
    ) -> tuple[Array, ...]:
        first, second = _BETA1 * first + (1 - _BETA1) * grad, _BETA2 * second + (1 - _BETA2) * grad**2
        step = first / (1 - powers[0]) / (np.sqrt(second / (1 - powers[1])) + _EPSILON)
        return weight - rate * (step + decay * weight), first, second, powers[0] * _BETA1, powers[1] * _BETA2

    return Row(name, name, _ADAM_INPUTS, run, expect)


def _run_adagrad(p: Any, weight: Any, grad: Any, squares: Any, rate: Any) -> tuple[Any, ...]:
    kernel(p, "adagrad_", weight, grad, squares, rate, None, _EPSILON, False)
    return weight, squares


def _adagrad(weight: Array, grad: Array, squares: Array, rate: Array) -> tuple[Array, ...]:
    squares = squares + grad**2
    return weight - rate * grad / (np.sqrt(squares) + _EPSILON), squares


ROWS = (
    Row("sgd", "sgd", "mn mn 1:positive", _sgd, lambda weight, grad, rate: weight - rate * grad),
    Row("momentum", "momentum", "mn mn mn 1:positive", _run_momentum, _momentum),
    _adam("adam", 0),
    _adam("adamw", _DECAY, 1.0, _DECAY, True),
    Row("adagrad", "adagrad", "mn mn mn:positive 1:positive", _run_adagrad, _adagrad),
    # Clipping gradients by their global norm runs this one.
    Row(
        "squared_l2_norm",
        "squared_l2_norm",
        "mn",
        lambda p, x: kernel(p, "squared_l2_norm", x),
        lambda x: np.array([(x**2).sum()]),
    ),
)
