"""The `rms_norm` kernel: allocates the results and hands addresses to the native plan."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from paddle import Tensor

import normdispatch as nd
from normdispatch.kit import addresses

from .. import _native
from .._kernel import cpu_kernel
from .._paddle import output_allocator
from .._rows import gradient_allocator, mixes_float64, plan_fields


def prepare_forward(call: nd.Call) -> Callable[..., Any]:
    if "gate" in call.inputs:
        return _prepare_gated_forward(call)
    run = _plan(call).forward
    allocate_y, y_dtype, place = output_allocator(call, call.outputs["y"])
    allocate_total, total_dtype, _ = output_allocator(call, call.outputs.get("total", call.outputs["y"]))

    def forward(
        x: Tensor, weight: Tensor | None, epsilon: float, bias: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        weight_address = 0 if weight is None else weight.data_ptr()
        bias_address = 0 if bias is None else bias.data_ptr()
        y = allocate_y(x, y_dtype, place)
        if residual is None:
            run(x.data_ptr(), weight_address, bias_address, 0, y.data_ptr(), 0)
            return y
        total = allocate_total(x, total_dtype, place)
        run(x.data_ptr(), weight_address, bias_address, residual.data_ptr(), y.data_ptr(), total.data_ptr())
        return y, total

    return forward


def prepare_backward(call: nd.Call) -> Callable[..., Any]:
    if "gate" in call.inputs:
        return _prepare_gated_backward(call)
    run, allocate = _plan(call).backward, gradient_allocator(call, "weight", "bias")

    def backward(
        grad: Tensor,
        x: Tensor,
        weight: Tensor | None,
        epsilon: float,
        bias: Tensor | None = None,
        total_grad: Tensor | None = None,
    ) -> list[Tensor | None]:
        dx, dweight, dbias = gradients = allocate(x, weight, bias)
        run(
            grad.data_ptr(),
            x.data_ptr(),
            0 if weight is None else weight.data_ptr(),
            0 if total_grad is None else total_grad.data_ptr(),
            0 if dx is None else dx.data_ptr(),
            0 if dweight is None else dweight.data_ptr(),
            0 if dbias is None else dbias.data_ptr(),
        )
        return gradients[:2] if bias is None else gradients

    return backward


def _prepare_gated_forward(call: nd.Call) -> Callable[..., Any]:
    run = _plan(call).forward
    allocate, dtype, place = output_allocator(call, call.outputs["y"])

    def forward(x: Tensor, weight: Tensor | None, epsilon: float, gate: Tensor, bias: Tensor | None = None) -> Tensor:
        y = allocate(x, dtype, place)
        run(*addresses(x, weight, bias, gate, y))
        return y

    return forward


def _prepare_gated_backward(call: nd.Call) -> Callable[..., Any]:
    run, allocate = _plan(call).backward, gradient_allocator(call, "weight", "bias", "gate")

    def backward(
        grad: Tensor, x: Tensor, weight: Tensor | None, epsilon: float, gate: Tensor, bias: Tensor | None = None
    ) -> list[Tensor | None]:
        dx, dweight, dbias, dgate = allocate(x, weight, bias, gate)
        run(*addresses(grad, x, weight, bias, gate, dx, dweight, dbias, dgate))
        return [dx, dweight, dgate] if bias is None else [dx, dweight, dbias, dgate]

    return backward


def _plan(call: nd.Call) -> _native.RmsNormPlan | _native.GatedRmsNormPlan:
    round_to = None if call.options["round_to"] is None else _native.Dtype[call.options["round_to"]]
    if "gate" in call.inputs:
        return _native.GatedRmsNormPlan(**plan_fields(call, "gate"), round_to=round_to)
    return _native.RmsNormPlan(**plan_fields(call, "residual"), round_to=round_to)


_FEATURES = ["bias", "residual", "gate", "no_weight", "mixed_dtypes", "weight_offset", "round_to", "out_dtype"]

KERNELS = [cpu_kernel("rms_norm", prepare_forward, prepare_backward, _FEATURES, mixes_float64)]
