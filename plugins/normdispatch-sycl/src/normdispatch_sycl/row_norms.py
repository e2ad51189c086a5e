"""The `rms_norm` and `layer_norm` kernels. The order of fields and tensors is that of row_norms.hpp."""

from __future__ import annotations

from typing import Any

from paddle import Tensor

import normdispatch as nd
from normdispatch.kit import gradient_spec

from .library import Function, Ops, bind, dtype_code


def _fields(call: nd.Call) -> list[int | float]:
    x, options = call.inputs["x"], call.options
    wanted = [int(gradient_spec(call, name) is not None) for name in ("weight", "bias")]
    sizes = x.size // x.shape[-1], x.shape[-1], int(call.op == "layer_norm"), dtype_code(options.get("round_to"))
    return [*sizes, *wanted, float(options["epsilon"]), float(options["weight_offset"])]


def _prepare_rms_forward(call: nd.Call) -> Function:
    inputs = [call.inputs.get(name) for name in ("x", "residual", "weight", "bias")]
    launch = bind(call, "row_norm_forward", _fields(call), inputs, [call.outputs["y"], call.outputs.get("total")])

    def forward(x: Tensor, weight: Any, epsilon: float, bias: Any = None, residual: Any = None) -> Any:
        y, total = launch(x, residual, weight, bias)
        return y if residual is None else (y, total)

    return forward


def _bind_backward(call: nd.Call) -> Function:
    h = call.outputs.get("total", call.inputs["x"])
    dx = h if gradient_spec(call, "x") or gradient_spec(call, "residual") else None
    inputs = [call.outputs["y"], h, call.inputs.get("weight"), h]
    results = [dx, gradient_spec(call, "weight"), gradient_spec(call, "bias")]
    return bind(call, "row_norm_backward", _fields(call), inputs, results)


def _prepare_rms_backward(call: nd.Call) -> Function:
    launch = _bind_backward(call)

    def backward(grad: Tensor, x: Tensor, weight: Any, epsilon: float, bias: Any = None, total_grad: Any = None) -> Any:
        return launch(grad, x, weight, total_grad)[: 2 if bias is None else 3]

    return backward


def _prepare_layer_forward(call: nd.Call) -> Function:
    forward = _prepare_rms_forward(call)
    return lambda x, weight, bias, epsilon, residual=None: forward(x, weight, epsilon, bias, residual)


def _prepare_layer_backward(call: nd.Call) -> Function:
    launch = _bind_backward(call)
    return lambda grad, x, weight, bias, epsilon, total_grad=None: launch(grad, x, weight, total_grad)


_FEATURES = ["residual", "no_weight", "mixed_dtypes", "weight_offset", "out_dtype"]
OPS: Ops = {
    "rms_norm": (_prepare_rms_forward, _prepare_rms_backward, [*_FEATURES, "bias", "round_to"]),
    "layer_norm": (_prepare_layer_forward, _prepare_layer_backward, [*_FEATURES, "no_bias"]),
}
