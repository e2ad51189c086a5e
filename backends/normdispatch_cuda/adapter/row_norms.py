"""The `rms_norm` and `layer_norm` kernels."""

from __future__ import annotations

import math
from typing import Any

from paddle import Tensor

import normdispatch as nd
from normdispatch.kit import addresses, allocator, gradient_spec, stream_reader

from .. import layer_norm, rms_norm
from ..driver import open_gpu
from .common import Function, Maybe, Ops, workspace


def _described(call: nd.Call) -> rms_norm.RmsNorm:
    *leading, width = call.inputs["x"].shape
    dtypes: dict[str, Any] = {name: spec.dtype for name, spec in call.inputs.items()}
    options = {name: call.options[name] for name in ("round_to", "epsilon", "weight_offset") if name in call.options}
    norm = layer_norm.LayerNorm if call.op == "layer_norm" else rms_norm.RmsNorm
    return norm(math.prod(leading), width, y=call.outputs["y"].dtype, **dtypes, **options)


def _prepare_rms_forward(call: nd.Call) -> Function:
    launch, stream = rms_norm.plan_forward(open_gpu(call.device_id), _described(call)), stream_reader(call)
    new_y, new_total = (allocator(call, call.outputs.get(name)) for name in ("y", "total"))

    def forward(x: Tensor, weight: Maybe, epsilon: float, bias: Maybe = None, residual: Maybe = None) -> Any:
        y, total = new_y(), new_total()
        launch(stream(), *addresses(x, residual, weight, bias, y, total))
        return y if total is None else (y, total)

    return forward


def _bind_backward(call: nd.Call) -> Function:
    dx = (
        call.outputs.get("total", call.inputs["x"])
        if gradient_spec(call, "x") or gradient_spec(call, "residual")
        else None
    )
    dweight, dbias = gradient_spec(call, "weight"), gradient_spec(call, "bias")
    plan = rms_norm.BackwardPlan(open_gpu(call.device_id), _described(call), dweight is not None, dbias is not None)
    allocators = [*(allocator(call, spec) for spec in (dx, dweight, dbias)), workspace(call, plan.workspace_bytes)]
    stream = stream_reader(call)

    def run(grad: Tensor, h: Tensor, weight: Maybe, total_grad: Maybe) -> list[Maybe]:
        results = [new() for new in allocators]
        plan.run(stream(), *addresses(grad, h, weight, total_grad, *results))
        return results[:3]

    return run


def _prepare_rms_backward(call: nd.Call) -> Function:
    run, count = _bind_backward(call), 3 if "bias" in call.inputs else 2
    return lambda grad, x, weight, epsilon, bias=None, total_grad=None: run(grad, x, weight, total_grad)[:count]


def _prepare_layer_forward(call: nd.Call) -> Function:
    forward = _prepare_rms_forward(call)
    return lambda x, weight, bias, epsilon, residual=None: forward(x, weight, epsilon, bias, residual)


def _prepare_layer_backward(call: nd.Call) -> Function:
    run = _bind_backward(call)
    return lambda grad, x, weight, bias, epsilon, total_grad=None: run(grad, x, weight, total_grad)


_FEATURES = ["residual", "no_weight", "mixed_dtypes", "weight_offset", "out_dtype"]
OPS: Ops = {
    "rms_norm": (_prepare_rms_forward, _prepare_rms_backward, [*_FEATURES, "bias", "round_to"]),
    "layer_norm": (_prepare_layer_forward, _prepare_layer_backward, [*_FEATURES, "no_bias"]),
}
