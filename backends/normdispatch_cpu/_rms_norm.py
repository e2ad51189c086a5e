"""The `rms_norm` kernel: allocates the results and hands addresses to the native plan."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from paddle import Tensor

import normdispatch as nd

from . import _native
from ._paddle import CPU, Allocator, output_allocator
from ._threads import max_threads

_CACHED_SIGNATURES = 512


def supports(call: nd.Call) -> nd.Refusal | None:
    dtypes = {spec.dtype for spec in (*call.inputs.values(), *call.outputs.values())}
    if "float64" in dtypes and not dtypes | {call.options["round_to"]} <= {"float64", None}:
        return nd.Refusal("float64 is mixed with a narrower dtype; use float64 throughout, or not at all")
    return None


# Options are read from the plan. They are named here because **options would cost a dict per call.
def forward(
    x: Tensor,
    weight: Tensor | None,
    epsilon: float,
    *,
    call: nd.Call,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    weight_offset: float = 0.0,
    round_to: str | None = None,
    out_dtype: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    run, allocate_y, y_dtype, allocate_total, total_dtype = _prepare_forward(call)
    weight_address = 0 if weight is None else weight.data_ptr()
    bias_address = 0 if bias is None else bias.data_ptr()
    y = allocate_y(x, y_dtype, CPU)
    if residual is None:
        run(x.data_ptr(), weight_address, bias_address, 0, y.data_ptr(), 0)
        return y
    total = allocate_total(x, total_dtype, CPU)
    run(x.data_ptr(), weight_address, bias_address, residual.data_ptr(), y.data_ptr(), total.data_ptr())
    return y, total


def backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    epsilon: float,
    *,
    call: nd.Call,
    bias: Tensor | None = None,
    total_grad: Tensor | None = None,
    weight_offset: float = 0.0,
    round_to: str | None = None,
    out_dtype: str | None = None,
) -> tuple[Tensor | None, ...]:
    run, allocators = _prepare_backward(call)
    dx, dweight, dbias = (
        None if allocator is None else allocator[0](like, allocator[1], CPU)
        for like, allocator in zip((x, weight, bias), allocators, strict=True)
    )
    run(*[0 if tensor is None else tensor.data_ptr() for tensor in (grad, x, weight, total_grad, dx, dweight, dbias)])
    return (dx, dweight) if bias is None else (dx, dweight, dbias)


@functools.lru_cache(maxsize=_CACHED_SIGNATURES)
def _prepare_forward(call: nd.Call) -> tuple[Callable[..., None], Allocator, Any, Allocator, Any]:
    y = call.outputs["y"]
    total = call.outputs.get("total", y)
    return _plan(call).forward, *output_allocator(y.shape, y.dtype), *output_allocator(total.shape, total.dtype)


@functools.lru_cache(maxsize=_CACHED_SIGNATURES)
def _prepare_backward(call: nd.Call) -> tuple[Callable[..., None], list[tuple[Allocator, Any] | None]]:
    """The native backward, and allocators for dx, dweight and dbias: None for one that is not wanted."""
    wanted = {name: spec for name, spec in call.inputs.items() if spec.needs_grad}
    normalised = call.outputs.get("total", call.inputs["x"])
    specs = (normalised if "x" in wanted or "residual" in wanted else None, wanted.get("weight"), wanted.get("bias"))
    return _plan(call).backward, [None if spec is None else output_allocator(spec.shape, spec.dtype) for spec in specs]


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
    forward=forward,
    backward=backward,
    priority=50,
    supports=supports,
    features=["call", "bias", "residual", "no_weight", "mixed_dtypes", "weight_offset", "round_to", "out_dtype"],
)
