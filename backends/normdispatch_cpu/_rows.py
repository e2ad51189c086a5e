"""What the kernels of RMSNorm and LayerNorm share."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from paddle import Tensor

import normdispatch as nd

from . import _native
from ._paddle import output_allocator
from ._threads import max_threads


def mixes_float64(call: nd.Call) -> bool:
    dtypes = {spec.dtype for spec in (*call.inputs.values(), *call.outputs.values())}
    return "float64" in dtypes and not dtypes | {call.options.get("round_to")} <= {"float64", None}


def plan_fields(call: nd.Call, companion: str) -> dict[str, Any]:
    """Return the fields of every row plan. `companion` names the plan's other input of x's shape."""
    dtypes = {name: _native.Dtype[spec.dtype] for name, spec in call.inputs.items()}
    *leading, width = call.inputs["x"].shape
    return {
        "rows": math.prod(leading),
        "width": width,
        "y": _native.Dtype[call.outputs["y"].dtype],
        **{name: dtypes.get(name) for name in ("x", "weight", "bias", companion)},
        "epsilon": call.options["epsilon"],
        "weight_offset": call.options["weight_offset"],
        "max_threads": max_threads(),
    }


def gradient_allocator(call: nd.Call, *names: str) -> Callable[..., list[Tensor | None]]:
    """Return a function that takes x and the named inputs, and allocates those of their gradients that are wanted."""
    wanted = {name: spec for name, spec in call.inputs.items() if spec.needs_grad}
    normalised = call.outputs.get("total", call.inputs["x"])
    specs = (normalised if "x" in wanted or "residual" in wanted else None, *map(wanted.get, names))
    blank: list[Tensor | None] = [None] * len(specs)
    steps = [(index, *output_allocator(call, spec)) for index, spec in enumerate(specs) if spec is not None]

    def allocate(*inputs: Tensor | None) -> list[Tensor | None]:
        gradients = blank.copy()
        for index, allocate_like, dtype, place in steps:
            gradients[index] = allocate_like(inputs[index], dtype, place)
        return gradients

    return allocate
