"""Paddle's own batch norm kernel, whole and as the local steps of sync batch norm.

It only ever sees scratch running statistics. The core writes the real ones, once, and with the biased variance.
Paddle's autograd never calls its gradient kernel, which vendors get wrong when an output is left out.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

import normdispatch as nd
from normdispatch.kit import channel_sizes

from ._entry import FLOAT32, FLOAT64, Entry
from ._layout import aligned
from ._limits import Limit, needs_kernel, overflows_32_bits
from ._system import constant, filled, is_allocated, is_capturing_graph, operator

_is_unbiased: dict[tuple[str, Any, int, bool], bool] = {}


def values_per_channel(call: nd.Call) -> int:
    outer, _, inner = channel_sizes(call)
    return outer * inner


def _data_format(channels_last: bool) -> str:
    return "NHWC" if channels_last else "NCHW"


def _native(x: Tensor, vectors: Sequence[Tensor], epsilon: float, channels_last: bool, training: bool = False) -> Any:
    """`vectors` are the mean, the variance, the weight and the bias. Training overwrites the first two.

    Return y, the new running statistics, and what its backward reads: two saved statistics and a reserve space.
    """
    is_test, layout = not training, _data_format(channels_last)
    return operator("batch_norm")(*map(aligned, (x, *vectors)), is_test, 0.0, epsilon, layout, is_test, training)


def _native_gradients(tensors: Sequence[Tensor | None], epsilon: float, channels_last: bool, training: bool) -> Any:
    """Return all of dx, dweight and dbias, because vendors' kernels go wrong when one is left out."""
    modes = not training, not training, training  # is_test, use_global_stats, trainable_statistics
    return operator("batch_norm_grad")(*map(aligned, tensors), 0.0, epsilon, _data_format(channels_last), *modes)


def _per_channel(x: Tensor, channels_last: bool, value: float, make: Callable[..., Tensor] = constant) -> Tensor:
    return make(x.shape[-1 if channels_last else 1], value, FLOAT64 if x.dtype == paddle.float64 else FLOAT32, x.place)


def _parameters(x: Tensor, weight: Tensor | None, bias: Tensor | None, channels_last: bool) -> list[Tensor]:
    return [
        _per_channel(x, channels_last, 1.0) if weight is None else weight,
        _per_channel(x, channels_last, 0.0) if bias is None else bias,
    ]


def _train(x: Tensor, weight: Tensor | None, bias: Tensor | None, epsilon: float, channels_last: bool) -> Any:
    scratch = [_per_channel(x, channels_last, 0.0, filled) for _ in range(2)]
    vectors = [*scratch, *_parameters(x, weight, bias, channels_last)]
    y, _, _, *saved = _native(x, vectors, epsilon, channels_last, training=True)
    return y, *scratch, saved


def _tracks_unbiased_variance(x: Tensor, channels_last: bool) -> bool | None:
    """Probe the kernel, because cuDNN's variance is unbiased, Paddle's is not, and vendors do not say.

    Return None if it has yet to be asked while a graph is being captured, which reading the answer would break.
    """
    key = str(x.place), x.dtype, x.ndim, channels_last
    if key not in _is_unbiased:
        if is_capturing_graph():
            return None
        values = np.array([1, 2, 3, 6], np.float32).repeat(2).reshape(4, 2, *[1] * (x.ndim - 2))
        probe = paddle.to_tensor(np.moveaxis(values, 1, -1).copy() if channels_last else values, place=x.place)
        variance = float(_train(probe.astype(x.dtype), None, None, 1e-5, channels_last)[2].numpy()[0])
        _is_unbiased[key] = abs(variance - 14 / 3) < abs(variance - 14 / 4)
    return _is_unbiased[key]


def _variance_by_plain_ops(x: Tensor, mean: Tensor, channels_last: bool) -> Tensor:
    channel_axis = x.ndim - 1 if channels_last else 1
    centred = x.astype(mean.dtype) - mean.reshape([-1 if axis == channel_axis else 1 for axis in range(x.ndim)])
    return (centred * centred).mean([axis for axis in range(x.ndim) if axis != channel_axis])


def _training(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, epsilon: float, channels_last: bool = False
) -> Any:
    y, mean, variance, saved = _train(x, weight, bias, epsilon, channels_last)
    is_unbiased = _tracks_unbiased_variance(x, channels_last)
    if is_unbiased is None:
        variance = _variance_by_plain_ops(x, mean, channels_last)
    elif is_unbiased:
        variance = variance * (1 - mean.shape[0] / math.prod(x.shape))
    return (y, mean, variance), saved


def _training_backward(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor | None,
    epsilon: float,
    *,
    state: Sequence[Tensor | None],
    channels_last: bool = False,
) -> Any:
    # Not every kernel makes a reserve space. cuDNN's is often empty, and its backward reads it without a check.
    saved = (part if is_allocated(part) else None for part in state)
    tensors = x, *_parameters(x, weight, None, channels_last), mean, variance, *saved, grad
    return _native_gradients(tensors, epsilon, channels_last, training=True)


def _moments(x: Tensor, channels_last: bool = False) -> Any:
    (_, mean, variance), _ = _training(x, None, None, 1e-5, channels_last)
    return mean, variance


def _normalise(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
    channels_last: bool = False,
) -> Tensor:
    return _native(x, [mean, variance, *_parameters(x, weight, bias, channels_last)], epsilon, channels_last)[0]


def _inverse_spread(variance: Tensor, epsilon: float) -> Tensor:
    """It comes from the kernel, as the normalised value of 1, so that the steps do not need a sound rsqrt as well."""
    ones = paddle.ones_like(variance).reshape([1, -1])
    return _normalise(ones, _per_channel(ones, False, 0.0), variance, None, None, epsilon).reshape([-1])


def _sums(x: Tensor, grad: Tensor, mean: Tensor, variance: Tensor, epsilon: float, channels_last: bool = False) -> Any:
    """The parameters' gradients under global statistics are just these sums.

    Autograd is avoided because a nested paddle.grad crashes the user's own, and any nested backward runs the final
    hooks of the outer one early, such as AMP's master gradients.
    """
    saved = mean, _inverse_spread(variance, epsilon), None  # as by a forward, in case a kernel reads these instead
    tensors = x, *_parameters(x, None, None, channels_last), mean, variance, *saved, grad
    return _native_gradients(tensors, epsilon, channels_last, training=False)[1:]


def _input_gradient(
    x: Tensor,
    grad: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor | None,
    dweight: Tensor | None,
    dbias: Tensor | None,
    epsilon: float,
    count: int,
    channels_last: bool = False,
) -> Tensor:
    """Add two normalisations: of grad - dbias / count, and of x with the weight -weight * r * dweight / count."""
    centre = paddle.zeros_like(mean) if dbias is None else dbias * (1 / count)
    dx = _normalise(grad, centre, variance, weight, None, epsilon, channels_last)
    if dweight is None:
        return dx
    slope = dweight * (-1 / count) * _inverse_spread(variance, epsilon)
    return dx + _normalise(x, mean, variance, slope if weight is None else slope * weight, None, epsilon, channels_last)


def batch_norm(
    dtypes: Sequence[str],
    limits: Sequence[Limit] = (),
    *,
    statistics_limits: Sequence[Limit] = (),
    backward_limits: Sequence[Limit] = (),
    has_sums: bool = False,
) -> list[Entry]:
    """The entries of the steps. Leave `has_sums` off if the backward is known to go wrong under global statistics."""
    common = [*limits, overflows_32_bits("offsets"), needs_kernel(lambda: "batch_norm")]
    one_value = Limit("with one value a channel it returns x", lambda call, system: values_per_channel(call) == 1)
    has_backward = needs_kernel(lambda: "batch_norm", in_backward=True)

    def entry(step: str, function: Any, features: list[str], own_limits: Sequence[Limit] = ()) -> Entry:
        return Entry(
            f"batch_norm.{step}",
            "batch_norm",
            lambda: function,
            dtypes=dtypes,
            has_gradient=False,
            features=["channels_last", *features],
            limits=[*own_limits, *common],
        )

    optional = ["no_weight", "no_bias"]
    training = entry("training", _training, optional, [*statistics_limits, *backward_limits, has_backward])
    return [
        replace(training, has_gradient=True, backward=_training_backward),
        entry("moments", _moments, [], [one_value, *statistics_limits]),
        entry("normalise", _normalise, optional),
        *[entry("sums", _sums, [], [needs_kernel(lambda: "batch_norm_grad")])] * has_sums,
        entry("input_gradient", _input_gradient, ["no_weight", "global_stats"]),
    ]
