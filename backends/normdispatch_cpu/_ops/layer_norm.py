"""The `layer_norm` kernel: allocates the results and hands addresses to the native plan."""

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
    run = _plan(call).forward
    allocate_y, y_dtype, place = output_allocator(call, call.outputs["y"])
    allocate_total, total_dtype, _ = output_allocator(call, call.outputs.get("total", call.outputs["y"]))

    def forward(
        x: Tensor, weight: Tensor | None, bias: Tensor | None, epsilon: float, residual: Tensor | None = None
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
    run, allocate = _plan(call).backward, gradient_allocator(call, "weight", "bias")

    def backward(
        grad: Tensor,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        epsilon: float,
        total_grad: Tensor | None = None,
    ) -> list[Tensor | None]:
        gradients = allocate(x, weight, bias)
        run(*addresses(grad, x, weight, total_grad, *gradients))
        return gradients

    return backward


def _plan(call: nd.Call) -> _native.LayerNormPlan:
    return _native.LayerNormPlan(**plan_fields(call, "residual"))


_FEATURES = ["residual", "no_weight", "no_bias", "mixed_dtypes", "weight_offset", "out_dtype"]

KERNELS = [cpu_kernel("layer_norm", prepare_forward, prepare_backward, _FEATURES, mixes_float64)]
