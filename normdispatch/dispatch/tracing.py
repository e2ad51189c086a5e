"""Keeping Paddle's two tracers out of our source. The one rewrites functions, and SOT simulates their bytecode."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import paddle

from normdispatch.dispatch.paddle_private import set_frame_translator

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def not_rewritten(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """to_static then calls the function as written, with traced tensors. It costs nothing per call."""
    paddle.jit.not_to_static(function)
    return function


def hidden_from_tracers(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """As not_rewritten, and SOT runs it as plain Python. `dispatch` does the latter for itself, without a wrapper."""

    @functools.wraps(function)
    def wrapper(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        return call_untranslated(set_frame_translator(None), function, *arguments, **keywords)

    return not_rewritten(wrapper)


def call_untranslated(translator: Any, function: Callable[..., Result], /, *arguments: Any, **keywords: Any) -> Result:
    """Call with SOT's translator, which the caller has just removed, left out; then put it back."""
    try:
        return function(*arguments, **keywords)
    finally:
        set_frame_translator(translator)
