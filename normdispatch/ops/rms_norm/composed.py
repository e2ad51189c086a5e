"""RMSNorm in stock Paddle ops, with the signatures of a kernel."""

from __future__ import annotations

from paddle import Tensor

from normdispatch.dispatch.dtypes import compute_dtype, promote
from normdispatch.dispatch.paddle_private import tensor_dtype
from normdispatch.ops.primitives import blocked_sum, cast, dtypes_of, rsqrt


def forward(
    x: Tensor,
    weight: Tensor | None,
    epsilon: float,
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    weight_offset: float = 0.0,
    round_to: str | None = None,
    out_dtype: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """y = round_to(h / sqrt(mean(h * h) + epsilon)) * (weight + weight_offset) + bias, for h = x + residual."""
    out_dtype = out_dtype or tensor_dtype(x)
    wide = compute_dtype(out_dtype, *dtypes_of(x, weight, bias, residual))
    if residual is not None:
        x = cast(cast(x, wide) + cast(residual, wide), promote(*dtypes_of(x, residual)))
    h = cast(x, wide)
    y = _rounded(h * _inverse_rms(h, epsilon), round_to, wide)
    if weight is not None:
        y = y * _factor(weight, weight_offset, wide)
    if bias is not None:
        y = y + cast(bias, wide)
    y = cast(y, out_dtype)
    return y if residual is None else (y, x)


def backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    epsilon: float,
    *,
    bias: Tensor | None = None,
    total_grad: Tensor | None = None,
    weight_offset: float = 0.0,
    round_to: str | None = None,
    out_dtype: str | None = None,
) -> tuple[Tensor | None, ...]:
    """dx = (g - n * mean(g * n)) / rms, for n the normalised x and g the gradient that reaches n."""
    wide = compute_dtype(*dtypes_of(grad, x, weight, bias))
    h, grad = cast(x, wide), cast(grad, wide)
    inverse_rms = _inverse_rms(h, epsilon)
    normalised = h * inverse_rms
    scaled = grad if weight is None else grad * _factor(weight, weight_offset, wide)
    dx = (scaled - normalised * _row_mean(scaled * normalised)) * inverse_rms
    if total_grad is not None:
        dx = dx + cast(total_grad, wide)
    dweight = None if weight is None else _sum_rows(grad * _rounded(normalised, round_to, wide), weight)
    gradients = cast(dx, tensor_dtype(x)), dweight
    return gradients if bias is None else (*gradients, _sum_rows(grad, bias))


def _row_mean(values: Tensor) -> Tensor:
    width = values.shape[-1]
    return values.mean(-1, keepdim=True) if width == -1 else blocked_sum(values, -1) * (1.0 / width)


def _inverse_rms(h: Tensor, epsilon: float) -> Tensor:
    return rsqrt(_row_mean(h * h) + epsilon)  # h * h is three times as fast as pow on the CPU


def _rounded(values: Tensor, dtype: str | None, wide: str) -> Tensor:
    return values if dtype is None else cast(cast(values, dtype), wide)


def _factor(weight: Tensor, offset: float, wide: str) -> Tensor:
    return cast(weight, wide) + offset if offset else cast(weight, wide)


def _sum_rows(values: Tensor, parameter: Tensor) -> Tensor:
    total = blocked_sum(values.reshape([-1, values.shape[-1]]), 0)
    return cast(total.reshape([-1]), tensor_dtype(parameter))
