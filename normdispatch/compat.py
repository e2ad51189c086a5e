"""Drop-in replacements for Paddle's incubate functions, which work on every device."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np
from paddle import Tensor

from normdispatch._paddle.devices import Device, call_isolated, is_grad_enabled
from normdispatch._paddle.tensors import tensor_dtype
from normdispatch._paddle.tracing import hidden_from_tracers
from normdispatch.autograd.copies import off_pinned_memory
from normdispatch.autograd.empty import zero_results
from normdispatch.dispatch.arguments import SYMBOLIC, common_device
from normdispatch.dispatch.contract import TensorSpec
from normdispatch.dtypes import compute_dtype
from normdispatch.ops.checks import check_floats, finite_number
from normdispatch.ops.primitives import cast, expand, sizes
from normdispatch.ops.rms_norm.op import add_rms_norm, rms_norm
from normdispatch.ops.row_norms import normalised_shape

__all__ = ["fused_rms_norm"]

# Each quant_max_bound stands for a dtype, which holds values down to the given one.
_QUANTISED = {127: ("int8", -128), 448: ("float8_e4m3fn", -448)}


@hidden_from_tracers
def fused_rms_norm(
    x: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor | None,
    epsilon: float,
    begin_norm_axis: int = 1,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    quant_scale: float = -1,
    quant_round_type: int = 0,
    quant_max_bound: float = 0,
    quant_min_bound: float = 0,
) -> tuple[Tensor, Tensor | None]:
    """paddle.incubate.nn.functional.fused_rms_norm, with a gradient for every input.

    h = (x + residual) + bias in x's dtype, and out = rms_norm(h) * norm_weight + norm_bias. With a positive
    `quant_scale`, out is quant_max_bound * quant_scale * out as int8 (a bound of 127) or float8_e4m3fn (448).
    Returns (out, h); h is None without a residual.
    """
    quantised = finite_number(quant_scale, "quant_scale") > 0
    if quantised:
        _check_quantisation(quant_round_type, quant_max_bound, quant_min_bound)
    x, residual, _ = off_pinned_memory((x, residual, norm_weight))
    named = {"x": x, "norm_weight": norm_weight, "norm_bias": norm_bias, "bias": bias, "residual": residual}
    tensors = {name: tensor for name, tensor in named.items() if tensor is not None or name == "x"}
    trailing = normalised_shape(tensors, begin_norm_axis)  # The check is here so that errors use our names.
    check_floats({name: TensorSpec((), tensor_dtype(tensor)) for name, tensor in tensors.items()})
    device = common_device(tensors)

    def run(x: Tensor) -> tuple[Tensor, Tensor | None]:
        dtype = tensor_dtype(x)
        addends = [] if residual is None else [cast(residual, dtype)]
        if bias is not None:
            addends.append(_bias_like(x, bias, trailing, device))
        if len(addends) == 2:
            x = add_rms_norm(x, addends.pop(0))[1]
        options: dict[str, Any] = {
            "bias": norm_bias,
            "begin_norm_axis": begin_norm_axis,
            "out_dtype": "float32" if quantised else None,
        }
        if addends:
            out, total = add_rms_norm(x, addends[0], norm_weight, epsilon, **options)
        else:
            out, total = rms_norm(x, norm_weight, epsilon, **options), None
        if quantised:
            out = _quantise(out.detach(), quant_scale, quant_round_type, quant_max_bound, quant_min_bound)
        return out, None if residual is None else total

    return call_isolated(device, is_grad_enabled(), run, x)


def _bias_like(x: Tensor, bias: Tensor, trailing: list[int], device: Device) -> Tensor:
    dtype = tensor_dtype(x)
    if device is not SYMBOLIC and 0 in x.shape:  # Paddle 3.0 crashes in the backward of an empty expand.
        return zero_results({"y": (x.shape, dtype)}, device, {"bias": bias})["y"]
    # It is expanded in float32 or wider, since that is where its gradient is summed.
    return cast(expand(cast(bias, compute_dtype(dtype)).reshape(trailing), sizes(x)), dtype)


def _check_quantisation(round_type: int, max_bound: float, min_bound: float) -> None:
    if finite_number(max_bound, "quant_max_bound") not in _QUANTISED:
        raise ValueError(f"quant_max_bound must be 127 (int8) or 448 (float8_e4m3fn), not {max_bound}")
    _, lowest = _QUANTISED[int(max_bound)]
    if not lowest <= finite_number(min_bound, "quant_min_bound") < max_bound or min_bound == 0:
        raise ValueError(f"quant_min_bound must be from {lowest} to below {max_bound}, and not 0; it is {min_bound}")
    if not isinstance(round_type, numbers.Real) or round_type not in (0, 1):
        raise ValueError(f"quant_round_type must be 0 (ties to even) or 1 (ties away from zero), not {round_type!r}")


def _quantise(y: Tensor, scale: float, round_type: int, max_bound: float, min_bound: float) -> Tensor:
    dtype, _ = _QUANTISED[int(max_bound)]
    scaled = y * float(np.float32(max_bound) * np.float32(scale))
    if dtype == "int8":
        scaled = _round(scaled, ties_to_even=round_type == 0)
    return scaled.clip(float(min_bound), float(max_bound)).astype(dtype)


def _round(values: Tensor, ties_to_even: bool) -> Tensor:
    """paddle.round will not do: its rule for ties changed between releases."""
    below = values.floor()
    excess = values - below
    tie_goes_up = (below * 0.5).floor() * 2 != below if ties_to_even else values > 0
    return below + ((excess > 0.5) | ((excess == 0.5) & tie_goes_up)).astype("float32")
