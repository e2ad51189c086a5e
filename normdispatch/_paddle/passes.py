"""Following Paddle's backward passes, since a hook learns neither when its pass ends nor whether it frees the graph."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from paddle import Tensor
from paddle.base import core

from normdispatch._paddle.symbols import CORE, symbol

_run_backward = symbol(CORE + "eager.run_backward")
_run_partial_grad = symbol(CORE + "eager.run_partial_grad")

_PROXIES = "_normdispatch_proxies"
_RETAIN_GRAPH = 2  # This is its position among the arguments of run_backward.
_NO_GRAD_VARS = 7  # This is its position among the arguments of run_partial_grad.


class _Running(threading.local):
    """The innermost pass of this thread."""

    def __init__(self) -> None:
        self.frees_graph = False
        self.visits: dict[Any, Any] = {}  # Each node keeps here what must not outlive the pass.


running = _Running()


def _follow(run: Callable[..., Any], frees_graph: bool, arguments: tuple[Any, ...]) -> Any:
    outer = running.frees_graph, running.visits
    try:
        running.frees_graph, running.visits = frees_graph, {}
        return run(*arguments)
    finally:
        running.frees_graph, running.visits = outer


def run_backward(*arguments: Any) -> Any:
    return _follow(_run_backward, not arguments[_RETAIN_GRAPH], arguments)


def run_partial_grad(*arguments: Any) -> Any:
    """Paddle runs this on a copy of the graph, so the graph itself stays whatever retain_graph says."""
    # A node with one input raises if that input is excluded, so the pass is cut before it reaches our node.
    excluded = list(arguments[_NO_GRAD_VARS] or ())
    excluded += [reference() for tensor in excluded for reference in tuple(vars(tensor).get(_PROXIES, ()))]
    return _follow(_run_partial_grad, False, (*arguments[:_NO_GRAD_VARS], excluded, *arguments[_NO_GRAD_VARS + 1 :]))


def exclude_with(tensor: Tensor, proxy: Tensor) -> None:
    """While `proxy` lives, it is among paddle.grad's no_grad_vars whenever `tensor` is."""
    references = vars(tensor).setdefault(_PROXIES, set())
    references.add(weakref.ref(proxy, references.discard))


def follow_passes() -> None:
    core.eager.run_backward, core.eager.run_partial_grad = run_backward, run_partial_grad


@contextlib.contextmanager
def following_passes() -> Iterator[None]:
    before = core.eager.run_backward, core.eager.run_partial_grad
    try:
        follow_passes()
        yield
    finally:
        core.eager.run_backward, core.eager.run_partial_grad = before
