"""The `rms_norm` kernel. The order of fields and tensors is that of rms_norm.hpp."""

from __future__ import annotations

from typing import Any

from paddle import Tensor

import normdispatch as nd
from normdispatch.kit import gradient_spec

from .library import Function, Ops, bind, dtype_code


def _fields(call: nd.Call) -> list[int | float]:
    x, options = call.inputs["x"], call.options
    wanted = [int(gradient_spec(call, name) is not None) for name in ("weight", "bias")]
    sizes = x.size // x.shape[-1], x.shape[-1], dtype_code(options["round_to"])
    return [*sizes, *wanted, float(options["epsilon"]), float(options["weight_offset"])]


def _prepare_forward(call: nd.Call) -> Function:
    inputs = [call.inputs.get(name) for name in ("x", "residual", "weight", "bias")]
    launch = bind(call, "rms_norm_forward", _fields(call), inputs, [call.outputs["y"], call.outputs.get("total")])

    def forward(x: Tensor, weight: Any, epsilon: float, bias: Any = None, residual: Any = None) -> Any:
        y, total = launch(x, residual, weight, bias)
        return y if residual is None else (y, total)

    return forward


def _prepare_backward(call: nd.Call) -> Function:
    h = call.outputs.get("total", call.inputs["x"])
    dx = h if gradient_spec(call, "x") or gradient_spec(call, "residual") else None
    inputs = [call.outputs["y"], h, call.inputs.get("weight"), h]
    results = [dx, gradient_spec(call, "weight"), gradient_spec(call, "bias")]
    launch = bind(call, "rms_norm_backward", _fields(call), inputs, results)

    def backward(grad: Tensor, x: Tensor, weight: Any, epsilon: float, bias: Any = None, total_grad: Any = None) -> Any:
        return launch(grad, x, weight, total_grad)[: 2 if bias is None else 3]

    return backward


_FEATURES = ["bias", "residual", "no_weight", "mixed_dtypes", "weight_offset", "round_to", "out_dtype"]
OPS: Ops = {"rms_norm": (_prepare_forward, _prepare_backward, _FEATURES)}
