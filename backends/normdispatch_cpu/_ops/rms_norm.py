"""The `rms_norm` kernel: allocates the results and hands addresses to the native plan."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from paddle import Tensor

import normdispatch as nd
from normdispatch.kit import addresses

from .. import _native
from .._kernel import cpu_kernel
from .._paddle import output_allocator
from .._threads import max_threads


def mixes_float64(call: nd.Call) -> bool:
    dtypes = {spec.dtype for spec in (*call.inputs.values(), *call.outputs.values())}
    return "float64" in dtypes and not dtypes | {call.options["round_to"]} <= {"float64", None}


def prepare_forward(call: nd.Call) -> Callable[..., Any]:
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
    run = _plan(call).backward
    wanted = {name: spec for name, spec in call.inputs.items() if spec.needs_grad}
    normalised = call.outputs.get("total", call.inputs["x"])
    specs = (normalised if "x" in wanted or "residual" in wanted else None, wanted.get("weight"), wanted.get("bias"))
    allocators = [None if spec is None else output_allocator(call, spec) for spec in specs]

    def backward(
        grad: Tensor,
        x: Tensor,
        weight: Tensor | None,
        epsilon: float,
        bias: Tensor | None = None,
        total_grad: Tensor | None = None,
    ) -> list[Tensor | None]:
        gradients = [
            None if allocator is None else allocator[0](like, allocator[1], allocator[2])
            for like, allocator in zip((x, weight, bias), allocators, strict=True)
        ]
        run(*addresses(grad, x, weight, total_grad, *gradients))
        return gradients[:2] if bias is None else gradients

    return backward


def _plan(call: nd.Call) -> _native.RmsNormPlan:
    dtypes = {name: _native.Dtype[spec.dtype] for name, spec in call.inputs.items()}
    *leading, width = call.inputs["x"].shape
    round_to = call.options["round_to"]
    return _native.RmsNormPlan(
        rows=math.prod(leading),
        width=width,
        x=dtypes["x"],
        y=_native.Dtype[call.outputs["y"].dtype],
        weight=dtypes.get("weight"),
        bias=dtypes.get("bias"),
        residual=dtypes.get("residual"),
        round_to=None if round_to is None else _native.Dtype[round_to],
        epsilon=call.options["epsilon"],
        weight_offset=call.options["weight_offset"],
        max_threads=max_threads(),
    )


_FEATURES = ["bias", "residual", "no_weight", "mixed_dtypes", "weight_offset", "round_to", "out_dtype"]

KERNELS = [cpu_kernel("rms_norm", prepare_forward, prepare_backward, _FEATURES, mixes_float64)]
