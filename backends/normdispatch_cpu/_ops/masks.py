"""The `mask_add` and `masked_softmax` kernels: allocate the results and hand addresses to the native plan."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from paddle import Tensor

import normdispatch as nd
from normdispatch.kit import addresses, item_bytes

from .. import _native
from .._kernel import FLOATS, cpu_kernel
from .._paddle import output_allocator
from .._threads import max_threads

_Gradients = tuple[Tensor | None, Tensor | None]


def mixes_float64(call: nd.Call) -> bool:
    mask = call.inputs.get("mask")
    return mask is not None and mask.dtype in FLOATS and (mask.dtype == "float64") != (call.dtype == "float64")


def prepare_forward(call: nd.Call) -> Callable[..., Any]:
    plan = _plan(call)
    run = plan.add_forward if call.op == "mask_add" else plan.softmax_forward
    allocate, dtype, place = output_allocator(call, call.outputs["y"])

    def forward(scores: Tensor, mask: Tensor | None, scale: float = 1.0, padding_mask: Tensor | None = None) -> Tensor:
        y = allocate(scores, dtype, place)
        run(
            scores.data_ptr(),
            0 if mask is None else mask.data_ptr(),
            0 if padding_mask is None else padding_mask.data_ptr(),
            y.data_ptr(),
        )
        return y

    return forward


def prepare_add_backward(call: nd.Call) -> Callable[..., Any]:
    run = _plan(call).add_backward
    allocate = _gradient_allocator(call)

    def backward(grad: Tensor, mask: Tensor | None, padding_mask: Tensor | None = None) -> _Gradients:
        gradients = allocate(grad, mask)
        run(*addresses(grad, mask, padding_mask, *gradients))
        return gradients

    return backward


def prepare_softmax_backward(call: nd.Call) -> Callable[..., Any]:
    run = _plan(call).softmax_backward
    allocate = _gradient_allocator(call)

    def backward(grad: Tensor, y: Tensor, scale: float, mask: Tensor | None = None) -> _Gradients:
        gradients = allocate(grad, mask)
        run(*addresses(grad, y, *gradients))
        return gradients

    return backward


def _gradient_allocator(call: nd.Call) -> Callable[[Tensor, Tensor | None], _Gradients]:
    wanted = {name: output_allocator(call, spec) for name, spec in call.inputs.items() if spec.needs_grad}

    def gradient(name: str, like: Tensor | None) -> Tensor | None:
        if like is None or name not in wanted:
            return None
        allocate, dtype, place = wanted[name]
        return allocate(like, dtype, place)

    return lambda grad, mask: (gradient("scores", grad), gradient("mask", mask))


def _plan(call: nd.Call) -> _native.MaskPlan:
    shape = call.inputs["scores"].shape
    mask, padding = call.inputs.get("mask"), call.inputs.get("padding_mask")
    if padding is not None:
        batch, keys = padding.shape
        padding = padding._replace(shape=(batch, *[1] * (len(shape) - 2), keys))
    return _native.MaskPlan(
        shape=shape,
        dtype=_native.Dtype[call.dtype],
        mask=_native_spec(mask),
        added=_native.Dtype[mask.dtype] if mask is not None and mask.dtype in FLOATS else None,
        padding=_native_spec(padding),
        causal=call.options["causal"],
        scale=call.options.get("scale", 1.0),
        max_threads=max_threads(),
    )


def _native_spec(mask: nd.TensorSpec | None) -> tuple[tuple[int, ...], int, bool] | None:
    return None if mask is None else (mask.shape, item_bytes(mask.dtype), mask.dtype in FLOATS)


_FEATURES = ["no_mask", "select_mask", "mixed_dtypes", "padding_mask", "causal", "mask_grad"]

KERNELS = [
    cpu_kernel("mask_add", prepare_forward, prepare_add_backward, _FEATURES, mixes_float64),
    cpu_kernel("masked_softmax", prepare_forward, prepare_softmax_backward, _FEATURES, mixes_float64),
]
