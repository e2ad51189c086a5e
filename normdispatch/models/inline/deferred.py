"""A tensor that is computed only if something other than a step of attention asks for it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

import paddle
from paddle import Tensor

from normdispatch._paddle.devices import call_isolated, is_grad_enabled
from normdispatch._paddle.tensors import version

_Shape = getattr(paddle, "Size", list)


@dataclass
class LayerCall:
    """One call of a patched layer. Unless it `defers`, each product is computed at once."""

    defers: bool
    wants_weights: bool = False
    read_weights_late: bool = False
    most_rows: float = 0  # This is the most rows of any product so far. A flash op counts as infinitely many.
    sublayer: object = None  # This is the layer that rewritten code is calling directly, with no hook between.
    pending: WeakSet[Deferred] = field(default_factory=WeakSet)


class _Current(threading.local):
    call: LayerCall | None = None


current = _Current()


class Deferred:
    """`compute` gives the tensor. `state` says which steps of attention lead to it, and is None once it is computed."""

    def __init__(
        self,
        state: Any,
        shape: list[int],
        dtype: Any,
        compute: Callable[[], Tensor],
        reads: Iterable[object] = (),
        parent: Deferred | None = None,
    ) -> None:
        self.state, self.sizes, self._dtype, self.parent = state, shape, dtype, parent
        self._compute: Callable[[], Tensor] | None = compute
        self.steps: int = parent.steps + 1 if parent else 1
        self.tracks_gradient = is_grad_enabled()
        self._versions = [(it, version(it)) for it in reads if isinstance(it, Tensor)]
        self._tensor: Tensor = None
        self.is_used = False  # This is set when the fused op has run in its place.
        self.layer_call = current.call or LayerCall(defers=True)
        self.layer_call.pending.add(self)

    @property
    def shape(self) -> Any:
        return _Shape(self.sizes) if self._compute else self._tensor.shape

    @property
    def dtype(self) -> Any:
        return self._dtype if self._compute else self._tensor.dtype

    def with_ancestors(self) -> Iterator[Deferred]:
        step: Deferred | None = self
        while step is not None:
            yield step
            step = step.parent

    def reads(self, tensor: object) -> bool:
        return any(it is tensor for it, _ in self._versions)

    def check_inputs(self) -> None:
        if any(version(tensor) != seen for tensor, seen in self._versions):
            raise RuntimeError(
                "a patched layer changed a tensor in place between the steps of its attention, in code that "
                "normdispatch cannot see; undo the patch of this layer with nd.patch(layer).undo()"
            )

    def replace_computation(self, compute: Callable[[], Tensor]) -> None:
        """The new one reads all that the steps so far have read."""
        self._compute, self._versions = compute, [it for step in self.with_ancestors() for it in step._versions]

    def evaluated(self) -> Tensor:
        if (compute := self._compute) is not None:
            self.check_inputs()
            is_same_mode = self.tracks_gradient == is_grad_enabled()
            self._tensor = compute() if is_same_mode else call_isolated(None, self.tracks_gradient, compute)
            # The earlier steps' tensors are freed as early as in the stock code.
            self.state, self._compute, self.parent, self._versions = None, None, None, []
            self.layer_call.pending.discard(self)
        return self._tensor

    def __getattr__(self, name: str) -> Any:
        return getattr(self.evaluated(), name)

    def __getitem__(self, index: Any) -> Any:
        return self.evaluated()[index]

    def __iter__(self) -> Any:
        return iter(self.evaluated())


class DeferredTuple(tuple[Any, ...]):
    """A tuple with a deferred item."""

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return pack(item) if isinstance(index, slice) else item

    def evaluated(self) -> tuple[Any, ...]:
        return tuple(map(evaluate, self))


DEFERRED_TYPES = frozenset({Deferred, DeferredTuple})


def pack(items: tuple[Any, ...]) -> tuple[Any, ...]:
    return items if DEFERRED_TYPES.isdisjoint(map(type, items)) else DeferredTuple(items)


def evaluate(value: Any) -> Any:
    return value.evaluated() if type(value) in DEFERRED_TYPES else value


def before_write(target: Any) -> Any:
    """What is still deferred may read the tensor that is about to change, so it is computed first."""
    if current.call and isinstance(target, Tensor | Deferred):
        for deferred in list(current.call.pending):
            if not deferred.is_used or deferred.reads(target):
                deferred.evaluated()
    return target
