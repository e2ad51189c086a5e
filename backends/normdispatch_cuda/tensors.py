"""Paddle's stream and allocator, for the card that a call's tensors are on."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor
from paddle.base import core

import normdispatch as nd


def stream_reader(call: nd.Call) -> Callable[[], int]:
    """Asked at every launch, since a capture or a stream guard changes it. paddle.device.current_stream wraps this."""
    current, card = core._get_current_stream, call.device_id
    return lambda: current(card).cuda_stream


def place_of(call: nd.Call) -> Any:
    return paddle.CUDAPlace(call.device_id)


def allocator(call: nd.Call, spec: nd.TensorSpec | None) -> Callable[[], Tensor | None]:
    """Paddle's allocator orders a block's reuse on the current stream, and serves a capture from the graph's pool."""
    if spec is None or spec.size == 0:
        return lambda: None
    return functools.partial(core.eager.ops.empty, list(spec.shape), getattr(paddle, spec.dtype), place_of(call))


def workspace(call: nd.Call, size: int) -> Callable[[], Tensor | None]:
    return allocator(call, nd.TensorSpec((size // 4,), "float32"))


def addresses(*tensors: Tensor | None) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
