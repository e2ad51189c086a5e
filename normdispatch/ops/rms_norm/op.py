"""RMSNorm: its public functions, and the signatures of its kernels."""

from __future__ import annotations

from typing import Any

from paddle import Tensor

from normdispatch._paddle.tracing import not_rewritten
from normdispatch.dispatch.plan import dispatch
from normdispatch.ops import row_norms
from normdispatch.ops.rms_norm import reference
from normdispatch.ops.row_norms import LAST, over_axes


@not_rewritten
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    epsilon: float = 1e-6,
    *,
    bias: Tensor | None = None,
    begin_norm_axis: int = -1,
    weight_offset: float = 0.0,
    round_to: Any = None,
    out_dtype: Any = None,
    gate: Tensor | None = None,
) -> Tensor:
    """x / sqrt(mean(x * x) + epsilon) * (weight + weight_offset) + bias, rounded once, at the end.

    Args:
        x: A float32, float64, float16 or bfloat16 tensor. Half types are computed in float32.
        weight, bias: Shaped like the normalised axes, or flat. Their dtypes may differ from x's.
        begin_norm_axis: The mean is taken over this axis and all that follow it.
        weight_offset: Added to the weight before any rounding; 1.0 for Gemma3.
        round_to: A dtype to round the normalised value to before the multiply, as Llama and Mistral do.
        out_dtype: The result's dtype, by default x's.
        gate: Shaped like x. The result is multiplied by silu(gate) before it is rounded.
    """
    if begin_norm_axis is not LAST:
        options = epsilon, weight_offset, round_to, out_dtype
        return over_axes(RMS_NORM, (x, weight, bias, None, gate), options, begin_norm_axis)
    return dispatch(RMS_NORM, (x, weight, bias, None, gate), (epsilon, weight_offset, round_to, out_dtype))


@not_rewritten
def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    epsilon: float = 1e-6,
    *,
    bias: Tensor | None = None,
    begin_norm_axis: int = -1,
    weight_offset: float = 0.0,
    round_to: Any = None,
    out_dtype: Any = None,
) -> tuple[Tensor, Tensor]:
    """(rms_norm(x + residual), x + residual) in one pass, with the options of `rms_norm` but for `gate`.

    The sum has the promoted dtype, so a float32 residual stream stays float32, and it is that rounded sum which is
    normalised. The first result has x's dtype unless `out_dtype` says otherwise.
    """
    if residual is None:
        raise TypeError("residual must be a paddle.Tensor, not None; without one, call rms_norm")
    tensors, options = (x, weight, bias, residual, None), (epsilon, weight_offset, round_to, out_dtype)
    result: tuple[Tensor, Tensor] = (
        dispatch(RMS_NORM, tensors, options)
        if begin_norm_axis is LAST
        else over_axes(RMS_NORM, tensors, options, begin_norm_axis)
    )
    return result


def _backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    epsilon: float,
    *,
    bias: Tensor | None = None,
    gate: Tensor | None = None,
    total_grad: Tensor | None = None,
    weight_offset: float = 0.0,
    round_to: str | None = None,
    out_dtype: str | None = None,
) -> tuple[Tensor | None, ...]:
    tensors = {"x": x, "weight": weight, "bias": bias, "gate": gate}
    found = row_norms.backward(grad, total_grad, tensors, epsilon, False, weight_offset, round_to)
    return found["x"], found.get("weight"), *(found[name] for name in ("bias", "gate") if name in found)


@row_norms.define_row_norm(
    "rms_norm",
    ("weight",),
    _backward,
    reference.sample_backward,
    describe=row_norms.describe,
    sample=reference.sample_forward,
)
def RMS_NORM(
    x: Tensor,
    weight: Tensor | None,
    epsilon: float,
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    gate: Tensor | None = None,
    weight_offset: float = 0.0,
    round_to: str | None = None,
    out_dtype: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    tensors = {"x": x, "weight": weight, "bias": bias, "residual": residual, "gate": gate}
    return row_norms.forward(tensors, epsilon, False, weight_offset, out_dtype, round_to)
