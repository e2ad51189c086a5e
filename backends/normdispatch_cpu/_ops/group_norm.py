"""The `group_norm` kernel: allocates the results and hands addresses to the native plan."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from paddle import Tensor

import normdispatch as nd
from normdispatch.kit import addresses

from .. import _native
from .._kernel import cpu_kernel
from .._paddle import output_allocator
from .._threads import max_threads
from .batch_norm import mixes_float64

_INPUTS = ("x", "weight", "bias")


def prepare_forward(call: nd.Call) -> Callable[..., Any]:
    run = _plan(call).forward
    allocate, dtype, place = output_allocator(call, call.outputs["y"])

    def forward(x: Tensor, weight: Tensor | None, bias: Tensor | None, num_groups: int, epsilon: float) -> Tensor:
        y = allocate(x, dtype, place)
        run(*addresses(x, weight, bias, y))
        return y

    return forward


def prepare_backward(call: nd.Call) -> Callable[..., Any]:
    run = _plan(call).backward
    specs = [call.inputs.get(name) for name in _INPUTS]
    allocators = [output_allocator(call, spec) if spec is not None and spec.needs_grad else None for spec in specs]

    def backward(
        grad: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None, num_groups: int, epsilon: float
    ) -> list[Tensor | None]:
        gradients = [
            None if allocator is None else allocator[0](like, allocator[1], allocator[2])
            for like, allocator in zip((x, weight, bias), allocators, strict=True)
        ]
        run(*addresses(grad, x, weight, bias, *gradients))
        return gradients

    return backward


def _plan(call: nd.Call) -> _native.GroupNormPlan:
    x, options = call.inputs["x"], call.options
    batch, channels = x.shape[0], x.shape[-1 if options["channels_last"] else 1]
    return _native.GroupNormPlan(
        batch=batch,
        channels=channels,
        positions=x.size // (batch * channels),
        groups=options["num_groups"],
        channels_last=options["channels_last"],
        silu=options["activation"] == "silu",
        epsilon=options["epsilon"],
        max_threads=max_threads(),
        **{name: _native.Dtype[call.inputs.get(name, x).dtype] for name in _INPUTS},
    )


_FEATURES = ["channels_last", "no_weight", "no_bias", "mixed_dtypes", "activation"]

KERNELS = [cpu_kernel("group_norm", prepare_forward, prepare_backward, _FEATURES, mixes_float64)]
