"""Keeping Paddle's tracers out of the dispatcher's source."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import paddle

Function = TypeVar("Function", bound=Callable[..., Any])


def opaque_to_tracers(function: Function) -> Function:
    """to_static then calls the function as written, with traced tensors, instead of rewriting it and its callees."""
    paddle.jit.not_to_static(function)
    return function
