"""What batch norm and GroupNorm share: their layouts, their checks, and sums per channel in stock ops."""

from __future__ import annotations

import math
from collections.abc import Mapping

from paddle import Tensor

from normdispatch._paddle.tensors import tensor_dtype
from normdispatch.dispatch.contract import TensorSpec
from normdispatch.dtypes import compute_dtype
from normdispatch.ops.checks import check_floats, same_shape
from normdispatch.ops.primitives import blocked_sum, cast, inverse_spread, sizes

# As in Paddle, a format says only where the channels are, whatever the rank.
_CHANNELS_LAST = {"NC": False, "NCL": False, "NCHW": False, "NCDHW": False, "NLC": True, "NHWC": True, "NDHWC": True}


def is_channels_last(data_format: object) -> bool:
    name = str(data_format).strip().upper()
    if name not in _CHANNELS_LAST:
        raise ValueError(f"data_format must be one of {', '.join(_CHANNELS_LAST)}, not {data_format!r}")
    return _CHANNELS_LAST[name]


def check_channel_specs(specs: Mapping[str, TensorSpec], channels_last: bool) -> None:
    """Every tensor but x must have a value for each channel."""
    check_floats(specs)
    shape = specs["x"].shape
    if not 2 <= len(shape) <= 5:
        raise ValueError(f"x must have 2 to 5 axes, but has shape {list(shape)}")
    channels = shape[-1 if channels_last else 1]
    for name, spec in specs.items():
        if name != "x" and not same_shape(spec.shape, [channels]):
            raise ValueError(
                f"{name} must have shape [{channels}] to fit x of shape {list(shape)} with its channels "
                f"{'last' if channels_last else 'first'}, not {list(spec.shape)}"
            )


class Channels:
    """x in the compute dtype, and the ways between its shape and that of a value per channel."""

    def __init__(self, x: Tensor, channels_last: bool, dtype: str | None = None) -> None:
        self.dtype = dtype or compute_dtype(tensor_dtype(x))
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
        return inverse_spread(self.spread(variance), epsilon)

    def factor(self, variance: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
        inverse = self.inverse_spread(variance, epsilon)
        return inverse if weight is None else inverse * self.spread(weight)
