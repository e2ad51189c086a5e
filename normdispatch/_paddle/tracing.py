"""Paddle's two tracers: to_static rewrites functions, and SOT simulates their bytecode. Both must leave ours alone."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import paddle
from paddle import Tensor

from normdispatch._paddle.symbols import CORE, needs, symbol

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

# This installs the callback through which SOT translates Python frames, and returns the one before.
set_frame_translator: Callable[[Any], Any] = symbol(CORE + "set_eval_frame", lambda callback: None)
StaticFunction: Any = symbol("paddle.jit.dy2static.program_translator:StaticFunction", type("Absent", (), {}))

_TRACED_TYPES = paddle.pir.Value, paddle.static.Variable


def is_traced(value: object) -> bool:
    # isinstance will not do, because in dynamic mode Variable claims every eager tensor as its own.
    return issubclass(type(value), _TRACED_TYPES)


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
    """Call without SOT's translator, which the caller has just removed, and then put it back."""
    try:
        return function(*arguments, **keywords)
    finally:
        set_frame_translator(translator)


_to_static_mode = symbol("paddle.base.dygraph.base:to_static_mode_guard", contextlib.nullcontext)


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """Within it, ops run at once, and a graph that is being traced gets none of them."""
    with contextlib.ExitStack() as stack:
        if not paddle.in_dynamic_mode():
            stack.enter_context(_to_static_mode(False))
            stack.enter_context(paddle.base.dygraph.guard(paddle.CPUPlace()))
        yield


@needs(
    "paddle.pir_utils:append_activation_in_pir",
    "paddle.base.dygraph_utils:_append_activation_in_dygraph",
    otherwise=lambda tensor, name: getattr(paddle.nn.functional, name)(tensor) if name else tensor,
)
def append_activation(tensor: Tensor, name: str | None) -> Tensor:
    """Apply it as Paddle's legacy layers do, whose defaults are not those of paddle.nn.functional."""
    if is_traced(tensor):
        return paddle.pir_utils.append_activation_in_pir(tensor, name)
    return paddle.base.dygraph_utils._append_activation_in_dygraph(tensor, act=name)
