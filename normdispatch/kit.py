"""For backends whose kernels take addresses: memory and streams of a call's card, without private Paddle calls."""

from __future__ import annotations

import math
import string
from collections.abc import Callable

from paddle import Tensor

from normdispatch.dispatch import paddle_private as private
from normdispatch.dispatch.contract import Call, TensorSpec

__all__ = ["addresses", "allocator", "channel_sizes", "gradient_spec", "item_bytes", "stream_reader"]


def allocator(call: Call, spec: TensorSpec | None) -> Callable[[], Tensor | None]:
    """A function that gives a new, unwritten tensor from Paddle's allocator, or None for no spec.

    It runs no kernel of a plug-in device, whose `empty` may be missing or may allocate nothing.
    """
    if spec is None:
        return lambda: None
    return private.allocator(list(spec.shape), spec.dtype, private.place_of(call.device, call.device_id))


def stream_reader(call: Call) -> Callable[[], int]:
    """A function that gives the handle of Paddle's current stream on the card. Call it at every launch."""
    return private.stream_reader(call.device, call.device_id)


def addresses(*tensors: Tensor | None) -> list[int]:
    """With 0 for None."""
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


def gradient_spec(call: Call, name: str) -> TensorSpec | None:
    """Of this input's gradient, or None if the input is absent or frozen."""
    spec = call.inputs.get(name)
    return spec if spec is not None and spec.needs_grad else None


def channel_sizes(call: Call) -> tuple[int, int, int]:
    """The x of a batch norm step, seen as [outer, channels, inner]."""
    shape = call.inputs["x"].shape
    axis = len(shape) - 1 if call.options["channels_last"] else 1
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def item_bytes(dtype: str) -> int:
    return 1 if dtype == "bool" else int(dtype.lstrip(string.ascii_lowercase)) // 8
