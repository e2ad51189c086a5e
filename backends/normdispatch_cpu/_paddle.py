"""Allocates outputs. Holds all of this backend's private Paddle calls."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle
from paddle.base import core

import normdispatch as nd

from . import _native

_TYPED_CPU = paddle.CPUPlace()
CPU = core.Place()  # ops convert a generic place faster
CPU.set_place(_TYPED_CPU)

Allocator = Callable[[paddle.Tensor, Any, Any], paddle.Tensor]
"""allocate(like, dtype, CPU) gives an uninitialised tensor of `like`'s shape."""

# Wrapping pooled memory costs a few microseconds more than Paddle's allocator. From this size on, malloc
# tends to hand freed pages back to the system, and faulting them in again costs far more.
_MIN_POOLED_BYTES = 512 << 10

_ITEM_BYTES = {"float32": 4, "float64": 8, "float16": 2, "bfloat16": 2}
_WITHOUT_COPY = True
_empty = core.eager.ops.empty


def output_allocator(spec: nd.TensorSpec) -> tuple[Allocator, Any]:
    """An allocator for such outputs, and the dtype to call it with.

    The signature is that of Paddle's own `empty_like`, so that a small call runs no Python frame for it.
    """
    if spec.size * _ITEM_BYTES[spec.dtype] < _MIN_POOLED_BYTES:
        return core.eager.ops.empty_like, getattr(paddle, spec.dtype)
    return _pooled_like, _native.Dtype[spec.dtype]


def _pooled_like(like: paddle.Tensor, dtype: _native.Dtype, place: Any) -> paddle.Tensor:
    # Swapping a tiny tensor's storage takes a third of the time of building a tensor around an array.
    # The tensor and its views keep the array alive, and the array keeps its block.
    tensor = _empty([1], paddle.float32, place)
    tensor.get_tensor().set(_native.pooled_array(like.shape, dtype), _TYPED_CPU, _WITHOUT_COPY)
    return tensor
