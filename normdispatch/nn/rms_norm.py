"""The RMSNorm layer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor

from normdispatch.dtypes import float_dtype_name
from normdispatch.nn.parameters import checked_shape, constant_parameter, layer_dtype
from normdispatch.ops.checks import finite_number, same_shape
from normdispatch.ops.rms_norm.op import add_rms_norm, rms_norm


class RMSNorm(paddle.nn.Layer):
    """RMSNorm over the trailing axes of shape `normalized_shape`, with the options of `normdispatch.rms_norm`.

    `weight_attr` and `bias_attr` are as in Paddle's layers: False leaves the parameter out, True or None gives the
    default one, and a ParamAttr describes it. There is a weight and no bias by default.
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        epsilon: float = 1e-6,
        weight_attr: Any = None,
        bias_attr: Any = False,
        *,
        weight_offset: float = 0.0,
        round_to: Any = None,
        out_dtype: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(dtype=layer_dtype(dtype))
        self.normalized_shape = checked_shape(normalized_shape, "normalized_shape")
        self.epsilon = finite_number(epsilon, "epsilon", lowest=0)
        self.weight_offset = finite_number(weight_offset, "weight_offset")
        self.round_to = None if round_to is None else float_dtype_name(round_to, "round_to")
        self.out_dtype = None if out_dtype is None else float_dtype_name(out_dtype, "out_dtype")
        if self.weight_offset and weight_attr is False:
            raise ValueError("weight_offset needs a weight to be added to, but weight_attr is False")
        self.weight = constant_parameter(
            self, self.normalized_shape, weight_attr, 1 - self.weight_offset, is_bias=False
        )
        self.bias = constant_parameter(self, self.normalized_shape, bias_attr, 0.0, is_bias=True)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        """Return y, or (y, x + residual) if a residual is given."""
        weight, axis = self.weight, -len(self.normalized_shape)
        # With a weight, the op makes this check.
        if weight is None and hasattr(x, "shape") and not same_shape(x.shape[axis:], self.normalized_shape):
            raise ValueError(f"x must end in the axes {self.normalized_shape}, but has shape {list(x.shape)}")
        options: dict[str, Any] = {
            "bias": self.bias,
            "begin_norm_axis": axis,
            "weight_offset": self.weight_offset,
            "round_to": self.round_to,
            "out_dtype": self.out_dtype,
        }
        if residual is None:
            return rms_norm(x, weight, self.epsilon, **options)
        return add_rms_norm(x, residual, weight, self.epsilon, **options)

    def extra_repr(self) -> str:
        return f"normalized_shape={self.normalized_shape}, epsilon={self.epsilon}"
