"""Allocates outputs. Holds all of this backend's private Paddle calls."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle.base import core

import normdispatch as nd
from normdispatch.kit import allocator, host_allocator, item_bytes

from . import _native

_TYPED_CPU = paddle.CPUPlace()
_CPU = core.Place()  # ops convert a generic place faster
_CPU.set_place(_TYPED_CPU)

Allocator = Callable[[paddle.Tensor, Any, Any], paddle.Tensor]
"""allocate(like, dtype, place) gives an uninitialised tensor of `like`'s shape."""

# Wrapping pooled memory costs a few microseconds more than Paddle's allocator. From this size on, malloc
# tends to hand freed pages back to the system, and faulting them in again costs far more.
_MIN_POOLED_BYTES = 512 << 10

# Copying a tensor's shape takes half the time of parsing one, so a plan keeps a model of an output up to this size.
_MAX_MODEL_BYTES = 16 << 10

_WITHOUT_COPY = True
_empty = core.eager.ops.empty


def output_allocator(call: nd.Call, spec: nd.TensorSpec) -> tuple[Allocator, Any, Any]:
    """Return an allocator for such outputs on the call's device, and the dtype and place to call it with.

    The signature is that of Paddle's own `empty_like`, so that a small call runs no Python frame for it.
    """
    if call.device != "cpu":
        allocate = allocator(call, spec)
        return lambda like, dtype, place: allocate(), None, None
    if not _is_pooled(spec):
        return host_allocator(spec.dtype)
    return _pooled_like, _native.Dtype[spec.dtype], _CPU


def shaped_allocator(call: nd.Call, spec: nd.TensorSpec) -> Callable[[], paddle.Tensor]:
    """Return an allocator for an output whose shape no tensor at hand has."""
    if call.device == "cpu" and _is_pooled(spec):
        return functools.partial(_pooled, spec.shape, _native.Dtype[spec.dtype])
    allocate: Callable[[], Any] = allocator(call, spec)
    if call.device == "cpu" and spec.size * item_bytes(spec.dtype) <= _MAX_MODEL_BYTES:
        empty_like, dtype, place = host_allocator(spec.dtype)
        return functools.partial(empty_like, allocate(), dtype, place)
    return allocate


def _is_pooled(spec: nd.TensorSpec) -> bool:
    return spec.size * item_bytes(spec.dtype) >= _MIN_POOLED_BYTES


def _pooled_like(like: paddle.Tensor, dtype: _native.Dtype, place: Any) -> paddle.Tensor:
    return _pooled(like.shape, dtype)


def _pooled(shape: Sequence[int], dtype: _native.Dtype) -> paddle.Tensor:
    # Swapping a tiny tensor's storage takes a third of the time of building a tensor around an array.
    # The tensor and its views keep the array alive, and the array keeps its block.
    tensor = _empty([1], paddle.float32, _CPU)
    tensor.get_tensor().set(_native.pooled_array(shape, dtype), _TYPED_CPU, _WITHOUT_COPY)
    return tensor
