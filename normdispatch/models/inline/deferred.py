"""A tensor that is computed only if something other than a step of attention asks for it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from paddle import Tensor

from normdispatch._paddle.devices import call_isolated, is_grad_enabled
from normdispatch._paddle.tensors import version


@dataclass
class LayerCall:
    """One call of a patched layer."""

    wants_weights: bool
    read_weights_late: bool = False
    sublayer: object = None  # This is the layer that rewritten code is calling directly, with no hook between.
    created: list[Deferred] = field(default_factory=list)


class _Current(threading.local):
    call: LayerCall | None = None


current = _Current()


class Deferred:
    """`compute` gives the tensor. `state` says which steps of attention lead to it, and is None once it is computed."""

    def __init__(
        self, state: Any, shape: list[int], dtype: Any, compute: Callable[[], Tensor], reads: Iterable[object]
    ) -> None:
        self.state, self.compute, self._shape, self._dtype = state, compute, shape, dtype
        self.tracks_gradient = is_grad_enabled()
        self._versions = [(it, version(it)) for it in reads if isinstance(it, Tensor)]
        self._tensor: Tensor | None = None
        self.is_used = False  # This is set when the fused op has run in its place.
        self.layer_call = current.call or LayerCall(wants_weights=False)
        self.layer_call.created.append(self)

    @property
    def shape(self) -> list[int]:
        return list(self._shape) if self._tensor is None else self._tensor.shape

    @property
    def dtype(self) -> Any:
        return self._dtype if self._tensor is None else self._tensor.dtype

    def reads(self, tensor: object) -> bool:
        return any(it is tensor for it, _ in self._versions)

    def check_inputs(self) -> None:
        if any(version(tensor) != seen for tensor, seen in self._versions):
            raise RuntimeError(
                "a patched layer changed a tensor in place between the steps of its attention, in code that "
                "normdispatch cannot see; undo the patch of this layer with nd.patch(layer).undo()"
            )

    def evaluated(self) -> Tensor:
        if self._tensor is None:
            self.check_inputs()
            is_same_mode = self.tracks_gradient == is_grad_enabled()
            self._tensor = self.compute() if is_same_mode else call_isolated(None, self.tracks_gradient, self.compute)
            self.state, self._versions = None, []
        return self._tensor

    def release(self) -> None:
        """It and its state refer to each other, and would otherwise hold their tensors until a collection."""
        if self.state is not None:
            self.state.values.clear()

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
        for deferred in current.call.created:
            if not deferred.is_used or deferred.reads(target):
                deferred.evaluated()
    return target
