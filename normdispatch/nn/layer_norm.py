"""The LayerNorm layer. Its attributes have the names of Paddle's, which model code often reads."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor

from normdispatch.nn.parameters import affine_parameters, checked_epsilon, checked_shape, layer_dtype
from normdispatch.ops.checks import flag, same_shape
from normdispatch.ops.layer_norm.op import add_layer_norm, layer_norm


class LayerNorm(paddle.nn.LayerNorm):
    """LayerNorm over the trailing axes, with the arguments and the state-dict keys of paddle.nn.LayerNorm."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        epsilon: float = 1e-5,
        weight_attr: Any = None,
        bias_attr: Any = None,
        name: str | None = None,
        *,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        eps: float | None = None,
    ) -> None:
        # Paddle's class is a base only for the code that finds such layers with isinstance, as AMP does.
        paddle.nn.Layer.__init__(self, dtype=layer_dtype(dtype))
        self._normalized_shape = checked_shape(normalized_shape, "normalized_shape")
        self._epsilon = checked_epsilon(epsilon, eps)
        is_affine = flag(elementwise_affine, "elementwise_affine")
        self._weight_attr = is_affine and weight_attr
        self._bias_attr = is_affine and flag(bias, "bias") and bias_attr
        size = math.prod(self._normalized_shape)
        self.weight, self.bias = affine_parameters(self, size, self._weight_attr, self._bias_attr, device)

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        """Return y, or (y, input + residual) if a residual is given."""
        axis = -len(self._normalized_shape)
        # The op checks a single axis against the weight, but a flat weight says nothing of the sizes of several.
        is_unchecked = (axis < -1 or self.weight is None) and hasattr(input, "shape")
        if is_unchecked and not same_shape(input.shape[axis:], self._normalized_shape):
            raise ValueError(f"x must end in the axes {self._normalized_shape}, but has shape {list(input.shape)}")
        if residual is None:
            return layer_norm(input, self.weight, self.bias, self._epsilon, begin_norm_axis=axis)
        return add_layer_norm(input, residual, self.weight, self.bias, self._epsilon, begin_norm_axis=axis)
