"""The `rms_norm` kernel: allocates the results and hands addresses to the native plan."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from paddle import Tensor

import normdispatch as nd

from . import _native
from ._paddle import CPU, output_allocator
from ._threads import max_threads


def supports(call: nd.Call) -> nd.Refusal | None:
    dtypes = {spec.dtype for spec in (*call.inputs.values(), *call.outputs.values())}
    if "float64" in dtypes and not dtypes | {call.options["round_to"]} <= {"float64", None}:
        return nd.Refusal("float64 is mixed with a narrower dtype; use float64 throughout, or not at all")
    return None


def prepare_forward(call: nd.Call) -> Callable[..., Any]:
    run = _plan(call).forward
    allocate_y, y_dtype = output_allocator(call.outputs["y"])
    allocate_total, total_dtype = output_allocator(call.outputs.get("total", call.outputs["y"]))

    def forward(
        x: Tensor, weight: Tensor | None, epsilon: float, bias: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        weight_address = 0 if weight is None else weight.data_ptr()
        bias_address = 0 if bias is None else bias.data_ptr()
        y = allocate_y(x, y_dtype, CPU)
        if residual is None:
            run(x.data_ptr(), weight_address, bias_address, 0, y.data_ptr(), 0)
            return y
        total = allocate_total(x, total_dtype, CPU)
        run(x.data_ptr(), weight_address, bias_address, residual.data_ptr(), y.data_ptr(), total.data_ptr())
        return y, total

    return forward


def prepare_backward(call: nd.Call) -> Callable[..., Any]:
    run = _plan(call).backward
    wanted = {name: spec for name, spec in call.inputs.items() if spec.needs_grad}
    normalised = call.outputs.get("total", call.inputs["x"])
    specs = (normalised if "x" in wanted or "residual" in wanted else None, wanted.get("weight"), wanted.get("bias"))
    allocators = [None if spec is None else output_allocator(spec) for spec in specs]

    def backward(
        grad: Tensor,
        x: Tensor,
        weight: Tensor | None,
        epsilon: float,
        bias: Tensor | None = None,
        total_grad: Tensor | None = None,
    ) -> list[Tensor | None]:
        gradients = [
            None if allocator is None else allocator[0](like, allocator[1], CPU)
            for like, allocator in zip((x, weight, bias), allocators, strict=True)
        ]
        run(*[0 if tensor is None else tensor.data_ptr() for tensor in (grad, x, weight, total_grad, *gradients)])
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


KERNEL = nd.Kernel(
    "rms_norm",
    backend="cpu",
    devices=["cpu"],
    dtypes=["float32", "float64", "float16", "bfloat16"],
    forward=prepare_forward,
    backward=prepare_backward,
    priority=50,
    supports=supports,
    features=["prepare", "bias", "residual", "no_weight", "mixed_dtypes", "weight_offset", "round_to", "out_dtype"],
)
