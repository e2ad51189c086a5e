"""Paddle's backward engine: hooks, saved tensors, nested passes, and the wrappers that our graph nodes need.

Each wrapper passes ordinary calls through unchanged. docs/internals/gradients.md says why no node can do this.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import paddle
from paddle import Tensor
from paddle.base import core

from normdispatch._paddle import passes
from normdispatch._paddle.symbols import CORE, TENSOR, needs, symbol
from normdispatch._paddle.tensors import tensor_dtype, zeros

add_grad_hook: Callable[[Tensor, Callable[[Tensor], Tensor | None]], object] = symbol(TENSOR + "_register_grad_hook")

_add_final_hook = symbol(CORE + "eager._add_backward_final_hook")
_amp_state = symbol("paddle.amp.auto_cast:amp_global_state")
_Recompute = symbol("paddle.distributed.fleet.recompute.recompute:RecomputeFunction")

_DUMP_PATH = [""] if "dump_backward_graph_path" in inspect.signature(paddle.grad).parameters else []


class _NeverApplied(paddle.autograd.PyLayer):  # type: ignore[misc]
    forward = backward = staticmethod(lambda context: None)


# A PyLayer's context on its own holds tensors in a way that obeys saved_tensors_hooks, and so recompute.
new_saved_tensor_store: Callable[[], Any] = symbol(f"{__name__}:_NeverApplied._backward_function")


@needs(CORE + "eager.register_saved_tensors_hooks", CORE + "eager.reset_saved_tensors_hooks", otherwise=lambda: False)
def saved_tensor_hooks_active() -> bool:
    """Paddle has no query for this, but it refuses a second pair of hooks."""
    try:
        core.eager.register_saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor)
    except ValueError:
        return True
    core.eager.reset_saved_tensors_hooks()
    return False


class _Nesting(threading.local):
    postponed: list[Callable[[], None]] | None = None


_nesting = _Nesting()


@contextlib.contextmanager
def keeping_final_hooks() -> Iterator[None]:
    """Any backward that ends uses up the hooks that wait for the user's, such as AMP's for master gradients."""
    outer, postponed = _nesting.postponed, list[Callable[[], None]]()
    try:
        _nesting.postponed = postponed
        yield
    finally:
        _nesting.postponed = outer
        for hook in postponed:
            _add_postponable_hook(hook)
        if outer is None and not postponed and _amp_state().use_master_grad:
            # AMP's hook may be older than our wrapper, and so have run. Entering auto_cast adds it again.
            with paddle.amp.auto_cast(enable=False):
                pass


def _add_postponable_hook(hook: Callable[[], None]) -> None:
    _add_final_hook(lambda: hook() if _nesting.postponed is None else _nesting.postponed.append(hook))


def run_nested_backward(outputs: Sequence[Tensor], grads: Sequence[Tensor], create_graph: bool) -> None:
    """Run a backward that is safe inside another.

    paddle.grad is not, because all of its calls share their state. Without target tensors it touches none of that.
    """
    with keeping_final_hooks():
        if create_graph:
            passes.run_partial_grad(list(outputs), [], list(grads), True, True, True, True, [], *_DUMP_PATH)
        else:
            paddle.autograd.backward(list(outputs), list(grads))


def _with_zeros_for_unused(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Recompute gives None for an argument that its function does not use, which a view's node cannot take."""

    def filled(argument: Any, grad: Any) -> Any:
        if isinstance(grad, tuple):
            return tuple(map(filled, argument, grad))
        if grad is not None or not isinstance(argument, Tensor) or argument.stop_gradient or argument.is_leaf:
            return grad
        return None if argument.is_dist() else zeros(argument.shape, tensor_dtype(argument), argument.place)

    @functools.wraps(backward)
    def wrapper(context: Any, *output_grads: Tensor) -> Any:
        grads = backward(context, *output_grads)
        arguments = context.saved_tensor()
        return tuple(map(filled, arguments, grads)) if len(arguments) == len(grads) else grads

    return wrapper


@functools.cache
def install_wrappers() -> None:
    """The first training call does this, so that importing normdispatch changes nothing in Paddle."""
    core.eager._add_backward_final_hook = _add_postponable_hook
    passes.follow_passes()
    _Recompute.backward = staticmethod(_with_zeros_for_unused(_Recompute.backward))
