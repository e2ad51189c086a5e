"""Running one signature of call, forward and backward, on the first kernel whose result passes the guard."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from paddle import Tensor

from normdispatch.dispatch import paddle_private as private
from normdispatch.dispatch.arguments import check_unchanged_since_forward
from normdispatch.dispatch.binding import Arguments, BoundForward, bind_forward, specialised
from normdispatch.dispatch.contract import Kernel
from normdispatch.dispatch.copies import differentiable_operand, make_contiguous
from normdispatch.dispatch.fallbacks import fallback_kernels
from normdispatch.dispatch.gradients import attach
from normdispatch.dispatch.guard import BadResultError, StructureCheck, check_no_alias, inputs_unchanged
from normdispatch.dispatch.health import BACKWARD, FORWARD
from normdispatch.dispatch.op import STATE, Tensors
from normdispatch.dispatch.own_graph import may_keep_own_graph
from normdispatch.dispatch.referee import Referee, is_observed
from normdispatch.dispatch.shortcut import Shortcut

_UNWATCHED = contextlib.nullcontext()


class Plan:
    def __init__(self, referee: Referee) -> None:
        self.referee, self.op, self.call, self.device = referee, referee.op, referee.call, referee.device
        self.kernels = [c.kernel for c in referee.candidates if c.kernel is not None and c.refusal is None]
        self.trainable = [name for name, spec in self.call.inputs.items() if spec.needs_grad]
        # A step without a backward meets trainable inputs only under create_graph, where Paddle's ops must serve it.
        self._is_left_to_paddle = bool(self.trainable) and self.op.composed_backward is None
        if self._is_left_to_paddle:
            self.kernels, self.trainable = list(fallback_kernels(self.op)), []
        self.shortcut: Shortcut | None = None
        self._forwards: dict[Kernel, BoundForward] = {}
        self._backwards: dict[Kernel, Callable[..., Any]] = {}
        specs = {**self.call.inputs, **self.call.outputs}
        self._saved_specs = {name: specs[name] for name in self.op.saved(self.call)}
        gradients = self.op.gradient_specs(self.call)
        wanted = {name: spec if spec and spec.needs_grad else None for name, spec in gradients.items()}
        self._check_outputs = StructureCheck(self.call.outputs, self.device)
        self._check_gradients = StructureCheck(wanted, self.device)
        self._sound_saved: Hashable = None

    def run(self, tensors: Arguments) -> Any:
        """The op's result: one tensor, or a tuple of them."""
        referee = self.referee
        if self.trainable and self.kernels and all(referee.obstacle(k, BACKWARD, k) for k in self.kernels):
            if self.op.fuses:
                return None
            raise referee.no_kernel(BACKWARD, None)  # better now than after a whole forward pass
        return referee.first_success(FORWARD, self.kernels, None, lambda kernel: self._forward(kernel, tensors))

    def recover(self, shortcut: Shortcut, tensors: Arguments, result: object, error: Exception | None) -> Any:
        """The shortcut raised, or returned something unexpected."""
        if error is None:
            try:
                with self.device.isolated():
                    outputs = self._check_outputs(result)
            except BadResultError as bad_result:
                error = bad_result
            else:
                shortcut.tally.count += 1
                return as_result(outputs)
        self.referee.fail(shortcut.kernel, FORWARD, error)
        return self.run(tensors)

    def _forward(self, kernel: Kernel, tensors: Arguments) -> Any:
        inputs = {name: tensor for name, tensor in zip(self.op.inputs, tensors, strict=True) if tensor is not None}
        if self._is_left_to_paddle:
            return as_result(self._guarded_forward(kernel, inputs, grad=True)[0])
        if self.trainable and kernel.differentiable:
            with_graph = functools.partial(self._guarded_forward, kernel, grad=True)
            if may_keep_own_graph(self.referee, kernel, inputs, lambda copies: with_graph(copies)[0]):
                return as_result(with_graph(inputs)[0])
        outputs, state = self._guarded_forward(kernel, inputs, grad=False)
        if not self.trainable:
            self._offer_shortcut(kernel, inputs, outputs)
            return as_result(outputs)
        known = inputs | outputs
        trainable = {name: known[name] for name in self.trainable}
        saved = {name: known[name] for name in self._saved_specs}
        in_graph = {name: output for name, output in outputs.items() if name not in self.op.without_gradient}
        return as_result(outputs | attach(in_graph, trainable, saved, functools.partial(self._backward, kernel, state)))

    def _guarded_forward(self, kernel: Kernel, inputs: Tensors, grad: bool) -> tuple[dict[str, Tensor], Any]:
        checking = self.referee.wants_values_checked(kernel, FORWARD)
        with self.device.isolated(grad):
            if kernel not in self._forwards:
                self._forwards[kernel] = bind_forward(self.op, kernel, self.call)
            inputs = {name: make_contiguous(tensor) for name, tensor in inputs.items()}
            with inputs_unchanged(inputs, is_observed()) if checking else _UNWATCHED:
                result, state = self._forwards[kernel].run(tuple(map(inputs.get, self.op.inputs))), None
            if STATE in kernel.features:
                if not isinstance(result, (tuple, list)) or len(result) != 2:
                    raise BadResultError("structure", "declares state, but did not return (result, state)")
                result, state = result
            outputs = self._check_outputs(result)
            if checking:
                check_no_alias(inputs, outputs)
                self.referee.check_values(kernel, FORWARD, self.op.sample_forward(self.call, inputs, outputs))
        return outputs, state

    def _offer_shortcut(self, kernel: Kernel, inputs: Tensors, outputs: Tensors) -> None:
        is_direct = STATE not in kernel.features and all(tensor.is_contiguous() for tensor in inputs.values())
        expected = private.fingerprint(as_result(outputs))
        if is_direct and expected is not None and self.referee.is_trusted(kernel, FORWARD):
            self.shortcut = Shortcut(kernel, self._forwards[kernel], self.device, expected)

    def _backward(self, forward: Kernel, state: Any, grads: Tensors, saved: Tensors, create_graph: bool) -> Tensors:
        op, call = self.op, self.call
        described = private.fingerprint(tuple(saved.values()))
        if described is None or described != self._sound_saved:
            check_unchanged_since_forward(saved, self._saved_specs, self.device)
            self._sound_saved = described
        with self.device.isolated(create_graph):
            prepare = differentiable_operand if create_graph else make_contiguous
            grads = {name: prepare(tensor) for name, tensor in grads.items()}
            if next(iter(call.outputs)) not in grads:
                return op.input_gradients(call, op.gradients_without_first_output(call, grads))
            saved = {name: prepare(tensor) for name, tensor in saved.items()}
            # Only Paddle's own ops can be differentiated again.
            kernels = fallback_kernels(op) if create_graph else self.kernels
            attempt = functools.partial(self._guarded_backward, state, grads, saved)
            return op.input_gradients(call, self.referee.first_success(BACKWARD, kernels, forward, attempt))

    def _guarded_backward(self, state: Any, grads: Tensors, saved: Tensors, kernel: Kernel) -> Tensors:
        if kernel not in self._backwards:
            assert kernel.backward is not None
            self._backwards[kernel] = specialised(kernel.backward, kernel, self.call)
        backward = self._backwards[kernel]
        if STATE in kernel.features:
            backward = functools.partial(backward, state=state)
        checking = self.referee.wants_values_checked(kernel, BACKWARD)
        watched = {**saved, **{f"the gradient of {name}": grad for name, grad in grads.items()}} if checking else {}
        with inputs_unchanged(watched, is_observed()) if checking else _UNWATCHED:
            result = self.op.run_backward(backward, self.call, grads, saved)
        gradients = self._check_gradients(result)
        if checking:
            # Paddle accumulates into a gradient in place. An incoming one is not used again, and may be passed on.
            check_no_alias(saved, {f"the gradient of {name}": grad for name, grad in gradients.items()})
            self.referee.check_values(kernel, BACKWARD, self.op.sample_backward(self.call, grads, saved, gradients))
        return gradients


def as_result(outputs: Mapping[str, Any]) -> Any:
    values = tuple(outputs.values())
    return values if len(values) > 1 else values[0]
