"""For backends whose kernels take addresses: memory and streams without private Paddle calls, and settings."""

from __future__ import annotations

import math
import string
from collections.abc import Callable

from paddle import Tensor

from normdispatch._paddle import devices
from normdispatch._paddle import tensors as storage
from normdispatch._paddle.tensors import host_allocator
from normdispatch.dispatch.contract import Call, Substitutes, TensorSpec
from normdispatch.parsing import (
    BUILT_IN_ACCELERATORS,
    parse_changes,
    parse_choice,
    parse_count,
    parse_environment,
    parse_plugin_devices,
    parse_switch,
)

__all__ = [
    "BUILT_IN_ACCELERATORS",
    "Substitutes",
    "addresses",
    "allocator",
    "channel_sizes",
    "gradient_spec",
    "host_allocator",
    "item_bytes",
    "parse_changes",
    "parse_choice",
    "parse_count",
    "parse_environment",
    "parse_plugin_devices",
    "parse_switch",
    "stream_reader",
]


def allocator(call: Call, spec: TensorSpec | None) -> Callable[[], Tensor | None]:
    """A function that gives a new, unwritten tensor from Paddle's allocator, or None for no spec.

    It runs no kernel of a plug-in device, whose `empty` may be missing or may allocate nothing.
    """
    if spec is None:
        return lambda: None
    return storage.allocator(list(spec.shape), spec.dtype, devices.place_of(call.device, call.device_id))


def stream_reader(call: Call) -> Callable[[], int]:
    """A function that gives the handle of Paddle's current stream on the device. Call it at every launch."""
    return devices.stream_reader(call.device, call.device_id)


def addresses(*tensors: Tensor | None) -> list[int]:
    """Each tensor's data_ptr(), and 0 for None."""
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


def gradient_spec(call: Call, name: str) -> TensorSpec | None:
    """The spec of this input's gradient, or None if the input is absent or frozen."""
    spec = call.inputs.get(name)
    return spec if spec is not None and spec.needs_grad else None


def channel_sizes(call: Call) -> tuple[int, int, int]:
    """The x of a batch norm step, seen as [outer, channels, inner]."""
    shape = call.inputs["x"].shape
    axis = len(shape) - 1 if call.options["channels_last"] else 1
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def item_bytes(dtype: str) -> int:
    return 1 if dtype == "bool" else int(dtype.lstrip(string.ascii_lowercase)) // 8
