"""A tensor that is computed only if something other than a known step asks for it.

Two rules make that safe. A step gets it only at its last use, so it has one reader. And it is computed
before any call or write that might change what it reads.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from normdispatch._paddle.devices import call_in_mode, current_mode, is_grad_enabled

_Shape = getattr(paddle, "Size", list)
# Computing a step recurses through those before it, so a loop of steps has to end somewhere.
_MOST_STEPS = 16

# It says whether the caller reads the item at an index of a result. None stands for a caller that may read all.
Wanted = Callable[[int], bool] | None


class _Current(threading.local):
    def __init__(self) -> None:
        self.pending: dict[int, weakref.ref[Deferred]] = {}
        self.alive: dict[int, weakref.ref[Deferred]] = {}  # This also has those that are computed or used up.
        self.wanted: tuple[object, Wanted] = None, None  # This has the layer that is being called, if it is one.
        self.last_loss: Tensor | None = None  # A loss layer gave this in the present call of its parent.
        self.most_rows = 0.0  # This is the most rows of any product in the present call of a layer.


current = _Current()


class Step(NamedTuple):
    """A substitution returns it for a result that can wait. The stock call then stays the way to compute that."""

    state: Any
    shape: list[int] | None
    dtype: Any
    compute: Callable[[], Tensor] | None = None  # This takes the stock call's place.


class Deferred:
    """`state` says which steps lead to it, and is None once it is computed."""

    def __init__(self, step: Step, compute: Callable[[], Tensor], reads: Iterable[object]) -> None:
        self.state, self.sizes, self._dtype = step.state, step.shape, step.dtype
        self._compute: Any = step.compute or compute
        self._tensor: Any = None
        self._mode, self._trains, self._steps = current_mode(), False, 1
        for it in reads:
            self._steps = max(self._steps, it._steps + 1) if type(it) is Deferred else self._steps
            self._trains |= self._mode[0] and isinstance(it, Tensor | Deferred) and not it.stop_gradient
        pending, alive, key = current.pending, current.alive, id(self)
        pending[key] = alive[key] = weakref.ref(self, lambda _: (pending.pop(key, None), alive.pop(key)))

    @property
    def shape(self) -> Any:
        return self.evaluated().shape if self.state is None or self.sizes is None else _Shape(self.sizes)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> Any:
        return self._tensor.dtype if self.state is None else self._dtype

    @property
    def stop_gradient(self) -> bool:
        return self._tensor.stop_gradient if self.state is None else not self._trains

    def evaluated(self) -> Tensor:
        if self.state is not None:
            current.pending.pop(id(self), None)
            self._tensor = self._compute() if self._mode == current_mode() else call_in_mode(self._mode, self._compute)
            # The earlier steps' tensors are freed as early as in the stock code.
            self.state = self._compute = None
        return self._tensor


LENT = "lent"  # No step knows this state, so whatever uses such a value computes it.


def lend(value: Any, is_read_again: Callable[[], bool]) -> Any:
    """Return a value to hand to a helper, while the caller keeps its own."""
    if type(value) is not Deferred or not is_read_again():
        return value
    if value.state is None:
        return value.evaluated()
    lent = Deferred(Step(LENT, value.sizes, value.dtype), value.evaluated, [value])
    del current.pending[id(lent)]
    return lent


def state_of(value: object) -> Any:
    """Return the state of a deferred value to which a step can still be added, or else None."""
    is_open = type(value) is Deferred and value._steps < _MOST_STEPS and value._mode[0] == is_grad_enabled()
    return value.state if is_open else None  # type: ignore[attr-defined]


def evaluate(value: Any) -> Any:
    return value.evaluated() if type(value) is Deferred else value


def computed(result: Any) -> Any:
    """Return a substitution's result, without letting it wait."""
    return result.compute() if type(result) is Step and result.compute else result


def compute_pending() -> None:
    while current.pending:
        evaluate(current.pending.pop(next(iter(current.pending)))())
