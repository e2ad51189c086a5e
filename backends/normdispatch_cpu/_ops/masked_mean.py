"""The `masked_mean` kernel: allocates the results and hands addresses to the native plan."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from paddle import Tensor

import normdispatch as nd
from normdispatch.kit import item_bytes

from .. import _native
from .._kernel import FLOATS, cpu_kernel
from .._paddle import shaped_allocator
from .._threads import max_threads


def prepare_forward(call: nd.Call) -> Callable[..., Any]:
    run, allocate = _plan(call).forward, shaped_allocator(call, call.outputs["y"])

    def forward(values: Tensor, mask: Tensor) -> Tensor:
        y = allocate()
        run(values.data_ptr(), mask.data_ptr(), y.data_ptr())
        return y

    return forward


def prepare_backward(call: nd.Call) -> Callable[..., Any]:
    run, allocate = _plan(call).backward, shaped_allocator(call, call.inputs["values"])

    def backward(grad: Tensor, mask: Tensor, shape: tuple[int, ...]) -> Tensor:
        dvalues = allocate()
        run(grad.data_ptr(), mask.data_ptr(), dvalues.data_ptr())
        return dvalues

    return backward


def _plan(call: nd.Call) -> _native.MaskedMeanPlan:
    values, mask = call.inputs["values"], call.inputs["mask"]
    return _native.MaskedMeanPlan(
        shape=values.shape,
        dtype=_native.Dtype[values.dtype],
        mask_shape=mask.shape,
        mask_bytes=item_bytes(mask.dtype),
        mask_is_float=mask.dtype in FLOATS,
        max_threads=max_threads(),
    )


# The mask only selects, so its dtype never meets that of the values.
KERNELS = [cpu_kernel("masked_mean", prepare_forward, prepare_backward, ["broadcast_mask"], lambda call: False)]
