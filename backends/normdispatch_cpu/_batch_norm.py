"""The kernels of batch norm's four local steps: allocate the results and hand addresses to the native plan."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from paddle import Tensor

import normdispatch as nd

from . import _native
from ._kernel import cpu_kernel
from ._paddle import output_allocator, vector_allocator
from ._threads import max_threads


def mixes_float64(call: nd.Call) -> bool:
    return len({spec.dtype == "float64" for spec in call.inputs.values()}) > 1


def prepare_moments(call: nd.Call) -> Callable[..., Any]:
    run = _plan(call).moments
    allocate = vector_allocator(call, call.outputs["mean"])

    def moments(x: Tensor) -> tuple[Tensor, Tensor]:
        mean, variance = allocate(), allocate()
        run(x.data_ptr(), mean.data_ptr(), variance.data_ptr())
        return mean, variance

    return moments


def prepare_normalise(call: nd.Call) -> Callable[..., Any]:
    run = _plan(call).normalise
    allocate, dtype, place = output_allocator(call, call.outputs["y"])

    def normalise(
        x: Tensor, mean: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None, epsilon: float
    ) -> Tensor:
        y = allocate(x, dtype, place)
        run(x.data_ptr(), mean.data_ptr(), variance.data_ptr(), _address(weight), _address(bias), epsilon, y.data_ptr())
        return y

    return normalise


def prepare_sums(call: nd.Call) -> Callable[..., Any]:
    run = _plan(call).sums
    allocate = vector_allocator(call, call.outputs["dweight"])

    def sums(x: Tensor, grad: Tensor, mean: Tensor, variance: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
        dweight, dbias = allocate(), allocate()
        operands = x.data_ptr(), grad.data_ptr(), mean.data_ptr(), variance.data_ptr()
        run(*operands, epsilon, dweight.data_ptr(), dbias.data_ptr())
        return dweight, dbias

    return sums


def prepare_input_gradient(call: nd.Call) -> Callable[..., Any]:
    run = _plan(call).input_gradient
    allocate, dtype, place = output_allocator(call, call.outputs["dx"])

    def input_gradient(
        x: Tensor,
        grad: Tensor,
        mean: Tensor,
        variance: Tensor,
        weight: Tensor | None,
        dweight: Tensor | None,
        dbias: Tensor | None,
        epsilon: float,
        count: int,
    ) -> Tensor:
        dx = allocate(x, dtype, place)
        operands = x.data_ptr(), grad.data_ptr(), mean.data_ptr(), variance.data_ptr()
        run(*operands, _address(weight), _address(dweight), _address(dbias), epsilon, count, dx.data_ptr())
        return dx

    return input_gradient


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _plan(call: nd.Call) -> _native.BatchNormPlan:
    x = call.inputs["x"]
    axis = len(x.shape) - 1 if call.options["channels_last"] else 1
    names = ("x", "mean", "variance", "weight", "bias", "dweight", "dbias")
    return _native.BatchNormPlan(
        outer=math.prod(x.shape[:axis]),
        channels=x.shape[axis],
        inner=math.prod(x.shape[axis + 1 :]),
        max_threads=max_threads(),
        **{name: _native.Dtype[call.inputs.get(name, x).dtype] for name in names},
    )


_STEPS = {
    "moments": (prepare_moments, []),
    "normalise": (prepare_normalise, ["mixed_dtypes", "no_weight", "no_bias"]),
    "sums": (prepare_sums, ["mixed_dtypes"]),
    "input_gradient": (prepare_input_gradient, ["mixed_dtypes", "no_weight", "global_stats"]),
}

KERNELS = [
    cpu_kernel(f"batch_norm.{step}", prepare, None, ["channels_last", *features], mixes_float64)
    for step, (prepare, features) in _STEPS.items()
]
