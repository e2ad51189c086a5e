"""The GroupNorm and InstanceNorm layers. Their attributes have the names of Paddle's, which model code often reads."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor

from normdispatch.nn.parameters import affine_parameters, checked_epsilon, checked_shape, layer_dtype
from normdispatch.ops.channels import is_channels_last
from normdispatch.ops.checks import finite_number, flag, integer
from normdispatch.ops.group_norm.op import checked_activation, checked_groups, group_norm, instance_norm

_InstanceNormBase: Any = paddle.nn.InstanceNorm2D.__base__


class GroupNorm(paddle.nn.GroupNorm):
    """GroupNorm with the arguments and the state-dict keys of paddle.nn.GroupNorm, and an optional fused SiLU."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        epsilon: float = 1e-5,
        weight_attr: Any = None,
        bias_attr: Any = None,
        data_format: str = "NCHW",
        name: str | None = None,
        *,
        affine: bool = True,
        device: Any = None,
        dtype: Any = None,
        eps: float | None = None,
        activation: str | None = None,
    ) -> None:
        # Paddle's classes are bases only for the code that finds such layers with isinstance.
        paddle.nn.Layer.__init__(self, dtype=layer_dtype(dtype))
        (self._num_channels,) = checked_shape(integer(num_channels, "num_channels"), "num_channels")
        self._num_groups = checked_groups(num_groups, self._num_channels)
        self._epsilon, self._activation = checked_epsilon(epsilon, eps), checked_activation(activation)
        self._data_format = "NHWC" if is_channels_last(data_format) else "NCHW"
        is_affine = flag(affine, "affine")
        self._weight_attr, self._bias_attr = is_affine and weight_attr, is_affine and bias_attr
        self.weight, self.bias = affine_parameters(self, self._num_channels, self._weight_attr, self._bias_attr, device)

    def forward(self, input: Tensor) -> Tensor:
        axis = -1 if self._data_format == "NHWC" else 1
        # Without parameters, nothing else would notice the wrong number of channels.
        if self.weight is None and getattr(input, "ndim", 0) > 1 and input.shape[axis] not in (-1, self._num_channels):
            raise ValueError(f"x must have {self._num_channels} channels, but has shape {list(input.shape)}")
        options: dict[str, Any] = {"data_format": self._data_format, "activation": self._activation}
        return group_norm(input, self._num_groups, self.weight, self.bias, self._epsilon, **options)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}{f', activation={self._activation}' if self._activation else ''}"


class InstanceNorm(_InstanceNormBase):
    """InstanceNorm for inputs of rank 2 to 5, with the arguments and the state-dict keys of paddle.nn.InstanceNorm2D.

    As there, the weight is called `scale`, and `momentum` has no effect.
    """

    def __init__(
        self,
        num_features: int,
        epsilon: float = 1e-5,
        momentum: float = 0.9,
        weight_attr: Any = None,
        bias_attr: Any = None,
        data_format: str = "NCHW",
        name: str | None = None,
    ) -> None:
        paddle.nn.Layer.__init__(self, dtype=layer_dtype(None))
        (self._num_features,) = checked_shape(integer(num_features, "num_features"), "num_features")
        self._epsilon, self._momentum = checked_epsilon(epsilon), finite_number(momentum, "momentum")
        self._data_format = "NHWC" if is_channels_last(data_format) else "NCHW"
        self._weight_attr, self._bias_attr = weight_attr, bias_attr
        self.scale, self.bias = affine_parameters(self, self._num_features, weight_attr, bias_attr)

    def forward(self, input: Tensor) -> Tensor:
        return instance_norm(input, self.scale, self.bias, self._epsilon, data_format=self._data_format)
