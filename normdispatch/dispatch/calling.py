"""Calling one kernel for one signature: its arguments going in, and the structure of what comes out."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from paddle import Tensor

from normdispatch._paddle.devices import Device, call_isolated, is_grad_enabled
from normdispatch._paddle.engine import saved_tensor_hooks_active
from normdispatch._paddle.tensors import Tensors, fingerprint, lend_storage, tensor_dtype, zeros
from normdispatch.autograd.attach import placeholder
from normdispatch.autograd.nested import Graph
from normdispatch.dispatch.contract import PREPARE, STATE, Call, Kernel, TensorSpec
from normdispatch.dispatch.op import Function, Op
from normdispatch.verify.guard import BadResultError, check_structure


def specialised(function: Function, kernel: Kernel, call: Call) -> Function:
    """A kernel's forward or backward, with the options that are features of this call filled in."""
    if PREPARE in kernel.features:
        prepared: Function = function(call)
        return prepared
    keywords = {name: value for name, value in call.options.items() if name.lower() in call.features}
    return functools.partial(function, **keywords) if keywords else function


class _Results:
    """`check_structure`, which accepts at a glance a result that is just like the last sound one."""

    def __init__(self, specs: Mapping[str, TensorSpec | None], device: Device) -> None:
        self._specs, self._device = specs, device
        self._sound: Hashable = None

    def named(self, result: object) -> dict[str, Tensor]:
        values = tuple(result) if isinstance(result, (tuple, list)) else (result,)
        described = fingerprint(values)
        if described is not None and described == self._sound:
            return {name: value for (name, spec), value in zip(self._specs.items(), values, strict=True) if spec}
        tensors = check_structure(values, self._specs, self._device)
        if all(tensors.get(name, value) is value for name, value in zip(self._specs, values, strict=True)):
            self._sound = described
        return tensors


class BoundForward:
    """It is kept in parts, so that a cached call can put them together without a Python frame of its own."""

    def __init__(self, op: Op, kernel: Kernel, call: Call, device: Device, function: Function) -> None:
        self._op, self._kernel, self._call = op, kernel, call
        self.results = _Results(call.outputs, device)
        self.options = tuple(call.options.values())
        keywords, count = (
            [name for name in call.inputs if name not in op.signature.positional],
            len(op.signature.positional),
        )
        positions = [
            (*op.signature.inputs, *call.options).index(name) for name in (*op.signature.positional, *keywords)
        ]
        # With one position, itemgetter would give the value itself and not a tuple of it.
        self.pick: Callable[[tuple[Any, ...]], Any]
        self.pick = operator.itemgetter(*positions) if len(positions) > 1 else operator.itemgetter(slice(1))

        def with_keywords(*values: Any) -> Any:
            return function(*values[:count], **dict(zip(keywords, values[count:], strict=True)))

        self.function = with_keywords if keywords else function

    def unchecked(self, inputs: Tensors) -> Any:
        return self.function(*self.pick((*map(inputs.get, self._op.signature.inputs), *self.options)))

    def run(self, inputs: Tensors, for_backward: bool) -> tuple[dict[str, Tensor], Any]:
        """The outputs, and the state for the kernel's backward."""
        # Recompute counts the tensors that each of its passes saves, so no graph is recorded under its hooks.
        if for_backward and self._kernel.differentiable and not saved_tensor_hooks_active():
            return call_isolated(None, True, self._record, inputs)
        return self._run(inputs)

    def _run(self, inputs: Tensors) -> tuple[dict[str, Tensor], Any]:
        result, state = self.unchecked(inputs), None
        if STATE in self._kernel.features:
            if not isinstance(result, (tuple, list)) or len(result) != 2:
                raise BadResultError("structure", "declares state, but did not return (result, state)")
            result, state = result
        return self.results.named(result), state

    def _record(self, inputs: Tensors) -> tuple[dict[str, Tensor], OwnGraph]:
        graph, specs = Graph(), self._call.inputs
        recorded, _ = self._run({name: graph.leaf(inputs[name], spec.needs_grad) for name, spec in specs.items()})
        outputs = {name: output.detach() for name, output in recorded.items()}
        for output in recorded.values():
            lend_storage(placeholder(tensor_dtype(output)), output)  # Backward needs its history, not its memory.
        return outputs, OwnGraph(graph, recorded, [spec.needs_grad for spec in specs.values()])


class OwnGraph:
    """The state of a differentiable kernel: the graph that Paddle recorded while it ran."""

    def __init__(self, graph: Graph, outputs: Tensors, wanted: list[bool]) -> None:
        self._graph, self._outputs, self._wanted = graph, outputs, wanted
        self.is_used = False  # It serves only once, because a second backward through a PyLayer crashes.

    def gradients(self, grads: Tensors) -> list[Tensor | None]:
        outputs, self.is_used = [self._outputs[name] for name in grads], True
        if any(output.stop_gradient for output in outputs):
            raise BadResultError("graph", "is declared differentiable, but its result is cut off from the graph")
        return self._graph.gradients(outputs, list(grads.values()), self._wanted)


class BoundBackward:
    def __init__(self, op: Op, kernel: Kernel, call: Call, device: Device, function: Function) -> None:
        assert op.backward is not None
        self._op, self._kernel, self._call, self._function = op, kernel, call, function
        self._run = op.backward.run or self._run_by_signature
        # Paddle's autograd gives the inputs' own gradients.
        specs = call.inputs if kernel.differentiable else op.backward.returns(call)
        self._to_inputs = None if kernel.differentiable else op.backward.to_inputs
        self._results = _Results({name: it if it and it.needs_grad else None for name, it in specs.items()}, device)

    def run(self, state: Any, grads: Tensors, saved: Tensors) -> dict[str, Tensor]:
        if self._kernel.differentiable:
            return self._results.named(self._function(state, grads))
        function = functools.partial(self._function, state=state) if STATE in self._kernel.features else self._function
        return self._results.named(self._run(function, self._call, grads, saved))

    def to_inputs(self, gradients: Tensors) -> Tensors:
        return self._to_inputs(self._call, gradients) if self._to_inputs else gradients

    def _run_by_signature(self, backward: Function, call: Call, grads: Tensors, saved: Tensors) -> Any:
        """A gradient for each output comes first, and then the arguments of the forward."""
        positional = self._op.signature.positional
        if not is_grad_enabled():  # Paddle's autograd learns from this which gradients are wanted.
            for name, tensor in saved.items():
                tensor.stop_gradient = not call.inputs[name].needs_grad
        arguments = [saved.get(name, call.options.get(name)) for name in positional]
        keywords = {name: tensor for name, tensor in saved.items() if name not in positional}
        return backward(*(grads[name] for name in call.outputs if name in grads), *arguments, **keywords)


def with_zero_gradients(op: Op, call: Call, device: Device, grads: Tensors) -> dict[str, Tensor]:
    """`grads`, with zeros for the outputs that are not in use."""
    return {
        name: grads[name] if name in grads else zeros(spec.shape, spec.dtype, device.place)
        for name, spec in call.outputs.items()
        if op.has_gradient(name, spec)
    }
