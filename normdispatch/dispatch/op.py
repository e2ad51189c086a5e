"""What the dispatcher knows of an op. `normdispatch.ops.define` fills it in from a function."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from normdispatch.dispatch.contract import Call, TensorSpec
from normdispatch.verify.sampling import Sample

if TYPE_CHECKING:
    from normdispatch._paddle.tensors import Tensors

Function = Callable[..., Any]


class Description(NamedTuple):
    outputs: dict[str, TensorSpec]
    options: dict[str, Any]
    # This says which features the call uses. An optional tensor, or an option off its default, need not be listed.
    features: Mapping[str, bool] = {}


@dataclass(frozen=True, kw_only=True)
class Backward:
    """How an op's backward kernels are called.

    Attributes:
        function: It gives the gradient in stock ops. Without it, Paddle's autograd does.
        sample: It gives parts of a real gradient beside a float64 reference.
        saved: It names the tensors that are kept for backward.
        run: It calls a kernel. Without it, a kernel gets the gradients and then the forward's arguments.
        returns: It says what a kernel returns.
        to_inputs: It maps a kernel's gradients to the inputs.
        later_results_of: The results after the first depend only on these inputs, so they give the others no gradient.
        without_first_gradient: It serves a pass that uses only later results. Without it, the first gets zeros.
    """

    function: Function | None = None
    sample: Callable[..., Iterable[Sample]] | None = None
    saved: Callable[[Call], Iterable[str]] = lambda call: call.inputs
    run: Callable[[Function, Call, Tensors, Tensors], Any] | None = None
    returns: Callable[[Call], Mapping[str, TensorSpec | None]] = lambda call: call.inputs
    to_inputs: Callable[[Call, Tensors], Tensors] | None = None
    later_results_of: tuple[str, ...] = ()
    without_first_gradient: Callable[[Call, Tensors], Tensors] | None = None


@dataclass(frozen=True, kw_only=True)
class Signature:
    """What an op takes and gives. The first five come from its function's parameters.

    Attributes:
        describe: It checks the arguments, and gives the results' specs. The default runs the function on the CPU.
        without_gradient: These inputs never train.
        may_be_strided: A kernel with the feature `strided` gets these inputs as they are.
    """

    inputs: tuple[str, ...]
    required: tuple[str, ...]
    positional: tuple[str, ...]
    defaults: Mapping[str, Any]
    features: frozenset[str]
    describe: Callable[..., Description]
    find_outputs: Callable[[Call, Tensors], Mapping[str, TensorSpec]] | None = None
    without_gradient: tuple[str, ...] = ()
    may_be_strided: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Checks:
    """How the guard judges an op's forward.

    Attributes:
        call_class: It says which calls pass or fail together. The default takes the options and the bucketed shapes.
        sample: It gives parts of a real result beside a float64 reference. The default runs the function in float64.
        precisions: It names the dtypes that set the tolerance. The default is all of the call's.
        masks: A probe fills these inputs with 0 and 1.
    """

    call_class: Callable[[Call], object]
    sample: Callable[..., Iterable[Sample]]
    precisions: Callable[[Call], Iterable[str | None]] | None = None
    masks: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Fallbacks:
    """An op in stock Paddle ops, for the calls that no kernel serves.

    Attributes:
        other_forms: Each is the op in other stock ops, and is offered as `composed.<name>`.
        steps: The function calls these ops. It is then the last resort, and needs no guard of its own.
        dtype_of_steps: It says in which dtype they run, so that a fused kernel hides no better kernel of a step.
    """

    function: Function
    on_host: Function
    composed_backward: Function | None
    host_backward: Function | None
    other_forms: Mapping[str, tuple[Function, Function]] = field(default_factory=dict)
    steps: tuple[str, ...] = ()
    dtype_of_steps: Callable[[Call], str] = lambda call: call.dtype
    zeros_when_empty: bool = False


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    origin: str
    signature: Signature
    checks: Checks
    fallbacks: Fallbacks
    backward: Backward | None
    examples: Callable[[], Any] | None = None

    def named(self, tensors: Iterable[Any]) -> dict[str, Any]:
        """The tensors that are present, from all of them in the order of `inputs`."""
        return {name: tensor for name, tensor in zip(self.signature.inputs, tensors, strict=True) if tensor is not None}

    def has_gradient(self, name: str, spec: TensorSpec) -> bool:
        return "float" in spec.dtype and name not in self.signature.without_gradient

    def precisions_of(self, call: Call) -> list[str | None]:
        """The dtypes that a sound kernel may round to on the way, which set the guard's tolerance."""
        if self.checks.precisions is not None:
            return list(self.checks.precisions(call))
        tensors = (*call.inputs.items(), *call.outputs.items())
        return [spec.dtype for name, spec in tensors if name not in self.signature.without_gradient]


OPS: dict[str, Op] = {}


def size_bucket(count: int) -> tuple[int, int]:
    """Each power of two stands alone, since 32-bit counts overflow at one and 32-bit offsets just after it."""
    return count.bit_length(), (count - 1).bit_length()
