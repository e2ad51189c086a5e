"""The `attention` kernel: allocates the results and hands addresses to the native plan."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from paddle import Tensor

import normdispatch as nd
from normdispatch.kit import addresses, gradient_spec, item_bytes

from .. import _native
from .._kernel import FLOATS, cpu_kernel
from .._paddle import Allocator, output_allocator, shaped_allocator
from .._threads import max_threads

_OPERANDS = "query", "key", "value"
_OPTIONAL = "mask", "padding_mask", "sinks", "startend_row_indices", "seed"
_ALL_ABSENT = (0,) * len(_OPTIONAL)


def mixes_float64(call: nd.Call) -> bool:
    dtypes = {spec.dtype for name, spec in call.inputs.items() if name != "padding_mask" and spec.dtype in FLOATS}
    return "float64" in dtypes and len(dtypes) > 1


def prepare_forward(call: nd.Call) -> Callable[..., Any]:
    run, is_strided = _plan(call, call.dtype).forward, bool(call.strided)
    allocate_y, dtype, place = _y_allocator(call)
    allocate_state = shaped_allocator(call, _state_spec(call)) if call.needs_grad else None

    def forward(query: Tensor, key: Tensor, value: Tensor, scale: float, **tensors: Tensor) -> tuple[Tensor, Any]:
        y, state = allocate_y(query, dtype, place), allocate_state() if allocate_state else None
        run(
            query.data_ptr(),
            key.data_ptr(),
            value.data_ptr(),
            y.data_ptr(),
            0 if state is None else state.data_ptr(),
            *(addresses(*map(tensors.get, _OPTIONAL)) if tensors else _ALL_ABSENT),
            (query.strides, key.strides, value.strides) if is_strided else (),
        )
        return y, state

    return forward


def prepare_backward(call: nd.Call) -> Callable[..., Any]:
    plan, wide_y = _plan(call, _wide(call)), nd.TensorSpec(call.outputs["y"].shape, _wide(call))
    # A row's logits have gradients that sum to 0 only with the unrounded y. The remainder would multiply the mean key.
    allocate_y = shaped_allocator(call, wide_y) if wide_y.dtype != call.dtype else None
    names = *_OPERANDS, "mask", "sinks"
    allocators = {name: output_allocator(call, spec) for name in names if (spec := gradient_spec(call, name))}
    returned = [name for name in names if name in call.inputs]

    def backward(
        grad: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        y: Tensor,
        scale: float,
        state: Tensor,
        **tensors: Tensor,
    ) -> list[Tensor | None]:
        inputs = {"query": query, "key": key, "value": value, **tensors}
        gradients = {name: allocate(inputs[name], *how) for name, (allocate, *how) in allocators.items()}
        y = allocate_y() if allocate_y else y
        saved = addresses(query, key, value, y, state, *map(tensors.get, _OPTIONAL))
        if allocate_y:
            plan.forward(*saved, ())
        plan.backward(grad.data_ptr(), *saved, *addresses(*map(gradients.get, names)))
        return [gradients.get(name) for name in returned]

    return backward


def _y_allocator(call: nd.Call) -> tuple[Allocator, Any, Any]:
    if "value_dim" not in call.features:
        return output_allocator(call, call.outputs["y"])
    allocate = shaped_allocator(call, call.outputs["y"])  # No input has y's shape.
    return lambda like, dtype, place: allocate(), None, None


def _state_spec(call: nd.Call) -> nd.TensorSpec:
    """Each row's largest logit and its sum of weights. As one logarithm, a mask of -1e9 would round the sum away."""
    batch, queries, heads, _ = call.inputs["query"].shape
    return nd.TensorSpec((batch, heads, queries, 2), _wide(call))


def _wide(call: nd.Call) -> str:
    return "float64" if call.dtype == "float64" else "float32"


def _plan(call: nd.Call, y_dtype: str) -> _native.AttentionPlan:
    inputs, sinks = call.inputs, call.inputs.get("sinks")
    return _native.AttentionPlan(
        **{name: (inputs[name].shape, _native.Dtype[inputs[name].dtype]) for name in _OPERANDS},
        y=_native.Dtype[y_dtype],
        mask=_mask_spec(inputs.get("mask"), 4),
        padding=_mask_spec(inputs.get("padding_mask"), 2),
        ranges=_mask_spec(inputs.get("startend_row_indices"), 4),
        sinks=None if sinks is None else _native.Dtype[sinks.dtype],
        **{name: call.options[name] for name in ("scale", "causal", "window", "softcap", "dropout")},
        max_threads=max_threads(),
    )


def _mask_spec(mask: nd.TensorSpec | None, rank: int) -> tuple[tuple[int, ...], int, _native.Dtype | None] | None:
    if mask is None:
        return None
    shape = (1,) * (rank - len(mask.shape)) + tuple(mask.shape)
    return shape, item_bytes(mask.dtype), _native.Dtype[mask.dtype] if mask.dtype in FLOATS else None


_FEATURES = [
    *_OPTIONAL,
    *("select_mask", "mask_grad", "causal", "window", "softcap", "dropout"),
    *("grouped_heads", "unequal_lengths", "value_dim", "mixed_dtypes", "strided", "state"),
]

KERNELS = [cpu_kernel("attention", prepare_forward, prepare_backward, _FEATURES, mixes_float64)]
