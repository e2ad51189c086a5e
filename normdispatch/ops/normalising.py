"""The arithmetic that RMSNorm, LayerNorm and GroupNorm share, in stock Paddle ops."""

from __future__ import annotations

import math
from collections.abc import Sequence

import paddle
from paddle import Tensor

from normdispatch.dispatch.arguments import is_symbolic
from normdispatch.ops.primitives import blocked_sum, constant, inverse_spread


def normalise(h: Tensor, axes: Sequence[int], epsilon: float, centred: bool) -> tuple[Tensor, Tensor]:
    """The normalised values, and the inverse of the spread that they were divided by."""
    if centred:
        h = h - _mean(h, axes, exactly=True)
        h = h - _mean(h, axes, exactly=True)  # The second pass removes the rounding error of a large mean.
    inverse = inverse_spread(_mean(h * h, axes), epsilon)  # On the CPU, h * h is three times as fast as pow.
    return h * inverse, inverse


def input_gradient(scaled: Tensor, normalised: Tensor, inverse: Tensor, axes: Sequence[int], centred: bool) -> Tensor:
    """(g - mean(g) - n * mean(g * n)) * inverse, for g the gradient that reaches n. RMSNorm has no mean(g)."""
    along = normalised * _mean(scaled * normalised, axes)
    return ((scaled - _mean(scaled, axes) if centred else scaled) - along) * inverse


def _mean(values: Tensor, axes: Sequence[int], exactly: bool = False) -> Tensor:
    """Paddle divides by a number by multiplying, which is not exact even for equal values."""
    sizes = [values.shape[axis] for axis in axes]
    if -1 in sizes or (exactly and is_symbolic(values)):
        return values.mean(list(axes), keepdim=True)
    for axis in axes:
        values = blocked_sum(values, axis)
    return values / constant(math.prod(sizes), values) if exactly else values * (1.0 / math.prod(sizes))


def silu(values: Tensor) -> Tensor:
    """Paddle's own has no second derivative on some releases."""
    return values * paddle.nn.functional.sigmoid(values)


def silu_slope(values: Tensor) -> Tensor:
    share = paddle.nn.functional.sigmoid(values)
    return share + values * share * (1.0 - share)
