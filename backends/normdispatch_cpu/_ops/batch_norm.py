"""The kernels of batch norm: allocate the results and hand addresses to the native plan."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from paddle import Tensor

import normdispatch as nd
from normdispatch.kit import addresses, channel_sizes

from .. import _native
from .._kernel import cpu_kernel
from .._paddle import output_allocator, shaped_allocator
from .._threads import max_threads


def mixes_float64(call: nd.Call) -> bool:
    return len({spec.dtype == "float64" for spec in call.inputs.values()}) > 1


def prepare_moments(call: nd.Call) -> Callable[..., Any]:
    run, allocate = _plan(call).moments, shaped_allocator(call, call.outputs["mean"])

    def moments(x: Tensor) -> Any:
        statistics = allocate(), allocate()
        run(*addresses(x, *statistics))
        return statistics

    return moments


def prepare_normalise(call: nd.Call) -> Callable[..., Any]:
    run = _plan(call).normalise
    allocate, dtype, place = output_allocator(call, call.outputs["y"])

    def normalise(
        x: Tensor, mean: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None, epsilon: float
    ) -> Tensor:
        y = allocate(x, dtype, place)
        weight_address = 0 if weight is None else weight.data_ptr()
        bias_address = 0 if bias is None else bias.data_ptr()
        run(x.data_ptr(), mean.data_ptr(), variance.data_ptr(), weight_address, bias_address, epsilon, y.data_ptr())
        return y

    return normalise


def prepare_sums(call: nd.Call) -> Callable[..., Any]:
    run = _plan(call).sums
    allocate = shaped_allocator(call, call.outputs["dweight"])

    def sums(x: Tensor, grad: Tensor, mean: Tensor, variance: Tensor, epsilon: float) -> Any:
        totals = allocate(), allocate()
        run(*addresses(x, grad, mean, variance), epsilon, *addresses(*totals))
        return totals

    return sums


def prepare_input_gradient(call: nd.Call) -> Callable[..., Any]:
    run = _plan(call).input_gradient
    allocate, dtype, place = output_allocator(call, call.outputs["dx"])

    def input_gradient(x: Tensor, *arguments: Any) -> Tensor:
        *tensors, epsilon, count = arguments
        dx = allocate(x, dtype, place)
        run(*addresses(x, *tensors), epsilon, count, dx.data_ptr())
        return dx

    return input_gradient


def prepare_running(call: nd.Call) -> Callable[..., Any]:
    spec = call.outputs["new_mean"]
    blend = functools.partial(_native.blend_running, _native.Dtype[spec.dtype], spec.size)
    allocate = shaped_allocator(call, spec)

    def running(running_mean: Tensor, running_var: Tensor, mean: Tensor, variance: Tensor, momentum: float) -> Any:
        results = allocate(), allocate()
        blend(momentum, *addresses(running_mean, mean, results[0]))
        blend(momentum, *addresses(running_var, variance, results[1]))
        return results

    return running


def prepare_training(call: nd.Call) -> Callable[..., Any]:
    run = _plan(call).training
    allocate_y, dtype, place = output_allocator(call, call.outputs["y"])
    allocate = shaped_allocator(call, call.outputs["mean"])

    def forward(x: Tensor, weight: Tensor | None, bias: Tensor | None, epsilon: float) -> Any:
        results = allocate_y(x, dtype, place), allocate(), allocate()
        run(*addresses(x, weight, bias), epsilon, *addresses(*results))
        return results

    return forward


def prepare_training_backward(call: nd.Call) -> Callable[..., Any]:
    run = _plan(call).training_backward
    allocate_dx, dtype, place = output_allocator(call, call.inputs["x"])
    allocate, wants_dx = shaped_allocator(call, call.outputs["mean"]), call.inputs["x"].needs_grad

    def backward(grad: Tensor, x: Tensor, mean: Tensor, variance: Tensor, weight: Any, epsilon: float) -> Any:
        gradients = allocate_dx(x, dtype, place) if wants_dx else None, allocate(), allocate()
        run(*addresses(x, grad, mean, variance, weight), epsilon, *addresses(*gradients))
        return gradients

    return backward


def _plan(call: nd.Call) -> _native.BatchNormPlan:
    outer, channels, inner = channel_sizes(call)
    wide = nd.TensorSpec((), "float64" if call.dtype == "float64" else "float32")
    names = ("x", "mean", "variance", "weight", "bias", "dweight", "dbias")
    dtypes = {name: _native.Dtype[call.inputs.get(name, wide).dtype] for name in names}
    return _native.BatchNormPlan(outer=outer, channels=channels, inner=inner, max_threads=max_threads(), **dtypes)


_STEPS = {
    "moments": (prepare_moments, None, []),
    "normalise": (prepare_normalise, None, ["mixed_dtypes", "no_weight", "no_bias"]),
    "sums": (prepare_sums, None, ["mixed_dtypes"]),
    "input_gradient": (prepare_input_gradient, None, ["mixed_dtypes", "no_weight", "global_stats"]),
    "training": (prepare_training, prepare_training_backward, ["no_weight", "no_bias"]),
}

KERNELS = [
    *(
        cpu_kernel(f"batch_norm.{step}", forward, backward, ["channels_last", *features], mixes_float64)
        for step, (forward, backward, features) in _STEPS.items()
    ),
    replace(cpu_kernel("batch_norm.running", prepare_running, None, [], mixes_float64), dtypes=["float32", "float64"]),
]
