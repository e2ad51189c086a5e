"""What the adapters of all ops share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

from paddle import Tensor

import normdispatch as nd
from normdispatch.kit import allocator

Maybe: TypeAlias = Tensor | None
Function = Callable[..., Any]
Ops = dict[str, tuple[Function, Function | None, list[str]]]  # forward, backward and features


def workspace(call: nd.Call, size: int) -> Callable[[], Maybe]:
    """Paddle's allocator orders a block's reuse on the current stream, and serves a capture from the graph's pool."""
    return allocator(call, nd.TensorSpec((size // 4,), "float32") if size else None)
