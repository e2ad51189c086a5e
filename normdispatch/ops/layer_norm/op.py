"""LayerNorm: its public functions, and the signatures of its kernels."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from paddle import Tensor

from normdispatch._paddle.tracing import not_rewritten
from normdispatch.dispatch.contract import TensorSpec
from normdispatch.dispatch.op import Description
from normdispatch.dispatch.plan import dispatch
from normdispatch.ops import row_norms
from normdispatch.ops.layer_norm import reference
from normdispatch.ops.row_norms import LAST, over_axes


@not_rewritten
def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: float = 1e-5,
    *,
    begin_norm_axis: int = -1,
    weight_offset: float = 0.0,
    out_dtype: Any = None,
) -> Tensor:
    """(x - mean) / sqrt(variance + epsilon) * (weight + weight_offset) + bias, rounded once, at the end.

    Args:
        x: A float32, float64, float16 or bfloat16 tensor. Half types are computed in float32.
        weight, bias: Shaped like the normalised axes, or flat. Their dtypes may differ from x's.
        begin_norm_axis: The mean and the biased variance are taken over this axis and all that follow it.
        weight_offset: Added to the weight before any rounding.
        out_dtype: The result's dtype, by default x's.
    """
    if begin_norm_axis is not LAST:
        return over_axes(LAYER_NORM, (x, weight, bias, None), (epsilon, weight_offset, out_dtype), begin_norm_axis)
    return dispatch(LAYER_NORM, (x, weight, bias, None), (epsilon, weight_offset, out_dtype))


@not_rewritten
def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: float = 1e-5,
    *,
    begin_norm_axis: int = -1,
    weight_offset: float = 0.0,
    out_dtype: Any = None,
) -> tuple[Tensor, Tensor]:
    """(layer_norm(x + residual), x + residual) in one pass. The sum is promoted and rounded as in `add_rms_norm`."""
    if residual is None:
        raise TypeError("residual must be a paddle.Tensor, not None; without one, call layer_norm")
    tensors, options = (x, weight, bias, residual), (epsilon, weight_offset, out_dtype)
    result: tuple[Tensor, Tensor] = (
        dispatch(LAYER_NORM, tensors, options)
        if begin_norm_axis is LAST
        else over_axes(LAYER_NORM, tensors, options, begin_norm_axis)
    )
    return result


def _describe(inputs: Mapping[str, TensorSpec], epsilon: Any, offset: Any, dtype: Any) -> Description:
    description = row_norms.describe(inputs, epsilon, offset, None, dtype)
    del description.options["round_to"]
    return description


def _backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
    *,
    total_grad: Tensor | None = None,
    weight_offset: float = 0.0,
    out_dtype: str | None = None,
) -> tuple[Tensor | None, ...]:
    tensors = {"x": x, "weight": weight, "bias": bias}
    return tuple(map(row_norms.backward(grad, total_grad, tensors, epsilon, True, weight_offset).get, tensors))


@row_norms.define_row_norm(
    "layer_norm",
    ("weight", "bias"),
    _backward,
    reference.sample_backward,
    describe=_describe,
    sample=reference.sample_forward,
)
def LAYER_NORM(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
    *,
    residual: Tensor | None = None,
    weight_offset: float = 0.0,
    out_dtype: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    tensors = {"x": x, "weight": weight, "bias": bias, "residual": residual}
    return row_norms.forward(tensors, epsilon, True, weight_offset, out_dtype)
