"""What the dispatcher must know about an op. Each op in normdispatch.ops fills this in."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

from paddle import Tensor

from normdispatch.dispatch.contract import Call, TensorSpec
from normdispatch.dispatch.guard import Sample

Tensors = Mapping[str, Tensor]

# Features of every op: preparing a function for each signature, and handing state from forward to backward.
PREPARE = "prepare"
STATE = "state"


class Description(NamedTuple):
    outputs: dict[str, TensorSpec]
    options: dict[str, Any]
    features: frozenset[str]


class Op(ABC):
    name: ClassVar[str]
    # Tensor arguments, in the order that the public function hands them over.
    inputs: ClassVar[tuple[str, ...]]
    required: ClassVar[tuple[str, ...]]
    without_gradient: ClassVar[tuple[str, ...]] = ()  # inputs and outputs
    # The steps that it is a fusion of. Where no registered kernel serves it, dispatch gives None and they serve.
    fuses: ClassVar[tuple[str, ...]] = ()
    # The inputs and options that a kernel's forward always gets. The rest are features, passed by keyword.
    positional: ClassVar[tuple[str, ...]]
    features: ClassVar[frozenset[str]]
    # The op in stock Paddle ops, with a kernel's signatures and every feature.
    composed_forward: Callable[..., Any]
    composed_backward: Callable[..., Any] | None = None  # None for a step whose caller sees to the gradient
    # Further (forward, backward) pairs in other stock ops, by name, for a device on which the first fails.
    other_composed_forms: ClassVar[Mapping[str, tuple[Callable[..., Any], Callable[..., Any]]]] = {}

    def __init__(self) -> None:
        OPS[self.name] = self

    @abstractmethod
    def describe(self, inputs: Mapping[str, TensorSpec], options: tuple[Any, ...]) -> Description:
        """Check the arguments. While a graph is traced, a dimension may be -1."""

    @abstractmethod
    def call_class(self, call: Call) -> object:
        """Calls on one device, with the same dtypes and frozen inputs, pass or fail together if they agree in this."""

    def saved(self, call: Call) -> tuple[str, ...]:
        """The inputs and outputs that backward needs."""
        return ()

    def run_backward(self, backward: Callable[..., Any], call: Call, grads: Tensors, saved: Tensors) -> Any:
        """Call a kernel's backward. `grads` has the first output's gradient, and those of other outputs in use."""
        raise NotImplementedError

    def gradient_specs(self, call: Call) -> Mapping[str, TensorSpec | None]:
        """What a kernel's backward returns, in order. None marks a slot that is ignored."""
        return call.inputs

    def gradients_without_first_output(self, call: Call, grads: Tensors) -> Tensors:
        """For an op of several outputs: what a kernel's backward would return if only the others are in use."""
        raise NotImplementedError

    def input_gradients(self, call: Call, gradients: Tensors) -> Tensors:
        """The gradient of each trainable input, from what the kernel returned."""
        return gradients

    def precisions(self, call: Call) -> Iterable[str | None]:
        """The dtypes that a sound kernel may round to on the way, which set the guard's tolerance."""
        tensors = {**call.inputs, **call.outputs}
        return [spec.dtype for name, spec in tensors.items() if name not in self.without_gradient]

    @abstractmethod
    def sample_forward(self, call: Call, inputs: Tensors, outputs: Tensors) -> Iterable[Sample]:
        """Parts of a real result, each beside its float64 reference."""

    def sample_backward(self, call: Call, grads: Tensors, saved: Tensors, gradients: Tensors) -> Iterable[Sample]:
        """Parts of the real gradients, each beside its float64 reference."""
        raise NotImplementedError


OPS: dict[str, Op] = {}


def size_bucket(count: int) -> tuple[int, int]:
    """Each power of two stands alone, since 32-bit counts overflow at one and 32-bit offsets just after it."""
    return count.bit_length(), (count - 1).bit_length()
