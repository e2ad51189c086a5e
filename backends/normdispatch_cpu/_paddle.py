"""Allocates outputs. Holds all of this backend's private Paddle calls."""

from __future__ import annotations

import functools
import string
from collections.abc import Callable
from typing import Any

import paddle
from paddle.base import core

import normdispatch as nd

from . import _native

_TYPED_CPU = paddle.CPUPlace()
_CPU = core.Place()  # ops convert a generic place faster
_CPU.set_place(_TYPED_CPU)

Allocator = Callable[[paddle.Tensor, Any, Any], paddle.Tensor]
"""allocate(like, dtype, place) gives an uninitialised tensor of `like`'s shape."""

# Wrapping pooled memory costs a few microseconds more than Paddle's allocator. From this size on, malloc
# tends to hand freed pages back to the system, and faulting them in again costs far more.
_MIN_POOLED_BYTES = 512 << 10

_DTYPE_CODES = {
    "float32": core.VarDesc.VarType.FP32,
    "float64": core.VarDesc.VarType.FP64,
    "float16": core.VarDesc.VarType.FP16,
    "bfloat16": core.VarDesc.VarType.BF16,
}
_WITHOUT_COPY = True
_empty = core.eager.ops.empty


def item_bytes(dtype: str) -> int:
    return 1 if dtype == "bool" else int(dtype.lstrip(string.ascii_lowercase)) // 8


def output_allocator(call: nd.Call, spec: nd.TensorSpec) -> tuple[Allocator, Any, Any]:
    """An allocator for such outputs on the call's card, and the dtype and place to call it with.

    The signature is that of Paddle's own `empty_like`, so that a small call runs no Python frame for it.
    """
    if call.device != "cpu":
        return _plug_in_like, _DTYPE_CODES[spec.dtype], _plug_in_place(call)
    if spec.size * item_bytes(spec.dtype) < _MIN_POOLED_BYTES:
        return core.eager.ops.empty_like, getattr(paddle, spec.dtype), _CPU
    return _pooled_like, _native.Dtype[spec.dtype], _CPU


def vector_allocator(call: nd.Call, spec: nd.TensorSpec) -> Callable[[], paddle.Tensor]:
    """An allocator for small outputs that have no input's shape."""
    shape = list(spec.shape)
    if call.device != "cpu":
        return functools.partial(_plug_in_empty, shape, _DTYPE_CODES[spec.dtype], _plug_in_place(call))
    return functools.partial(_empty, shape, getattr(paddle, spec.dtype), _CPU)


def _plug_in_place(call: nd.Call) -> paddle.CustomPlace:
    spellings = {name.lower(): name for name in paddle.device.get_all_custom_device_type()}
    return paddle.CustomPlace(spellings[call.device], call.device_id)


def _plug_in_like(like: paddle.Tensor, dtype: Any, place: Any) -> paddle.Tensor:
    return _plug_in_empty(like.shape, dtype, place)


def _plug_in_empty(shape: list[int], dtype: Any, place: Any) -> paddle.Tensor:
    # Straight from the device's allocator: its `empty_like` kernel may be missing, or may allocate nothing.
    tensor = _empty([1], paddle.float32, _CPU)
    storage = tensor.get_tensor()
    storage._clear()
    storage._set_dims(shape)
    storage._mutable_data(place, dtype)
    return tensor


def _pooled_like(like: paddle.Tensor, dtype: _native.Dtype, place: Any) -> paddle.Tensor:
    # Swapping a tiny tensor's storage takes a third of the time of building a tensor around an array.
    # The tensor and its views keep the array alive, and the array keeps its block.
    tensor = _empty([1], paddle.float32, place)
    tensor.get_tensor().set(_native.pooled_array(like.shape, dtype), _TYPED_CPU, _WITHOUT_COPY)
    return tensor
