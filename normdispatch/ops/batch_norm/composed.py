"""Batch norm's local steps in stock Paddle ops, with the signatures of a kernel.

With r = 1 / sqrt(variance + epsilon) and n = (x - mean) * r, each per channel.
"""

from __future__ import annotations

import math

from paddle import Tensor

from normdispatch.dispatch.dtypes import compute_dtype
from normdispatch.dispatch.paddle_private import tensor_dtype
from normdispatch.ops.primitives import blocked_sum, cast, rsqrt, sizes


class _Channels:
    """x in the compute dtype, and the ways between its shape and that of a value per channel."""

    def __init__(self, x: Tensor, channels_last: bool) -> None:
        self.dtype = compute_dtype(tensor_dtype(x))
        self.x = cast(x, self.dtype)
        self._axis = x.ndim - 1 if channels_last else 1

    def spread(self, vector: Tensor) -> Tensor:
        return cast(vector, self.dtype).reshape([-1 if axis == self._axis else 1 for axis in range(self.x.ndim)])

    def sum(self, values: Tensor) -> Tensor:
        if -1 in values.shape:
            return values.sum([axis for axis in range(values.ndim) if axis != self._axis])
        stacked = values.reshape([math.prod(values.shape[: self._axis]), values.shape[self._axis], -1])
        if stacked.shape[2] > 1:
            stacked = blocked_sum(stacked, 2)
        return blocked_sum(stacked, 0).reshape([-1])

    def mean(self, values: Tensor) -> Tensor:
        count = math.prod(size for axis, size in enumerate(sizes(values)) if axis != self._axis)
        return self.sum(values) * (1 / count) if isinstance(count, int) else self.sum(values) / count.astype(self.dtype)

    def inverse_spread(self, variance: Tensor, epsilon: float) -> Tensor:
        return rsqrt(self.spread(variance) + epsilon)

    def factor(self, variance: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
        inverse = self.inverse_spread(variance, epsilon)
        return inverse if weight is None else inverse * self.spread(weight)


def moments(x: Tensor, *, channels_last: bool = False) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance. The second pass also corrects the mean, so a large one does no harm."""
    channels = _Channels(x, channels_last)
    rough = channels.mean(channels.x)
    centred = channels.x - channels.spread(rough)
    correction = channels.mean(centred)
    centred = centred - channels.spread(correction)
    return rough + correction, channels.mean(centred * centred)


def normalise(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
    *,
    channels_last: bool = False,
) -> Tensor:
    """n * weight + bias."""
    channels = _Channels(x, channels_last)
    y = (channels.x - channels.spread(mean)) * channels.factor(variance, weight, epsilon)
    return cast(y if bias is None else y + channels.spread(bias), tensor_dtype(x))


def sums(
    x: Tensor, grad: Tensor, mean: Tensor, variance: Tensor, epsilon: float, *, channels_last: bool = False
) -> tuple[Tensor, Tensor]:
    """sum(grad * n) and sum(grad), which are the gradients of the weight and the bias."""
    channels = _Channels(x, channels_last)
    grad = cast(grad, channels.dtype)
    products = channels.sum(grad * (channels.x - channels.spread(mean)))
    return products * channels.inverse_spread(variance, epsilon).reshape([-1]), channels.sum(grad)


def input_gradient(
    x: Tensor,
    grad: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor | None,
    dweight: Tensor | None,
    dbias: Tensor | None,
    epsilon: float,
    count: int,
    *,
    channels_last: bool = False,
) -> Tensor:
    """weight * r * (grad - dbias / count - n * dweight / count); with global statistics, weight * r * grad."""
    channels = _Channels(x, channels_last)
    grad = cast(grad, channels.dtype)
    if dweight is not None and dbias is not None:
        slope = channels.inverse_spread(variance, epsilon) * channels.spread(dweight) * (1 / count)
        grad = grad - channels.spread(dbias) * (1 / count) - (channels.x - channels.spread(mean)) * slope
    return cast(grad * channels.factor(variance, weight, epsilon), tensor_dtype(x))


def running(
    running_mean: Tensor, running_var: Tensor, mean: Tensor, variance: Tensor, momentum: float
) -> tuple[Tensor, Tensor]:
    """The new running statistics. The momentum is the share of the old ones."""

    def blend(old: Tensor, new: Tensor) -> Tensor:
        wide = compute_dtype(tensor_dtype(old), tensor_dtype(new))
        return cast(cast(old, wide) * momentum + cast(new, wide) * (1 - momentum), tensor_dtype(old))

    return blend(running_mean, mean), blend(running_var, variance)
