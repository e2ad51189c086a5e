"""Running one signature of call on the first kernel whose result passes the guard."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from paddle import Tensor

from normdispatch.dispatch import paddle_private as private
from normdispatch.dispatch.backward_plan import BackwardPlan
from normdispatch.dispatch.binding import Arguments, BoundForward, bind_forward
from normdispatch.dispatch.contract import Kernel
from normdispatch.dispatch.copies import make_contiguous
from normdispatch.dispatch.fallbacks import fallback_kernels
from normdispatch.dispatch.gradients import attach
from normdispatch.dispatch.guard import UNWATCHED, BadResultError, StructureCheck, check_no_alias, inputs_unchanged
from normdispatch.dispatch.health import BACKWARD, FORWARD
from normdispatch.dispatch.op import STATE, Tensors
from normdispatch.dispatch.own_graph import may_keep_own_graph
from normdispatch.dispatch.referee import Failure, Referee, is_observed
from normdispatch.dispatch.shortcut import Shortcut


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
        self._check_outputs = StructureCheck(self.call.outputs, self.device)
        self._backward = BackwardPlan(referee, self.kernels) if self.trainable else None

    def run(self, tensors: Arguments, failure: Failure | None = None) -> Any:
        """The op's result: one tensor, or a tuple of them."""
        referee = self.referee
        if self.trainable and self.kernels and all(referee.obstacle(k, BACKWARD, k) for k in self.kernels):
            if self.op.fuses:
                return None
            raise referee.no_kernel(BACKWARD, None)  # better now than after a whole forward pass
        return referee.first_success(
            FORWARD, self.kernels, None, lambda kernel: self._forward(kernel, tensors), failure
        )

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
                return self.with_gradient(shortcut.kernel, None, tensors, as_result(outputs))
        self.referee.fail(shortcut.kernel, FORWARD, error)
        return self.run(tensors, Failure(shortcut.kernel, error))

    def _forward(self, kernel: Kernel, tensors: Arguments) -> Any:
        inputs = {name: tensor for name, tensor in zip(self.op.inputs, tensors, strict=True) if tensor is not None}
        if self._is_left_to_paddle:
            return as_result(self._guarded_forward(kernel, inputs, grad=True)[0])
        if self.trainable and kernel.differentiable:
            with_graph = functools.partial(self._guarded_forward, kernel, grad=True)
            if may_keep_own_graph(self.referee, kernel, inputs, lambda copies: with_graph(copies)[0]):
                return as_result(with_graph(inputs)[0])
        outputs, state = self._guarded_forward(kernel, inputs, grad=False)
        self._offer_shortcut(kernel, inputs, outputs)
        return self.with_gradient(kernel, state, tensors, as_result(outputs))

    def with_gradient(self, kernel: Kernel, state: Any, tensors: Arguments, result: Any) -> Any:
        """The kernel's accepted result, as a function of the trainable inputs if there are any."""
        backward = self._backward
        if backward is None:
            return result
        results = result if type(result) is tuple else (result,)
        outputs = dict(zip(self.call.outputs, results, strict=True))
        known = dict(zip(self.op.inputs, tensors, strict=True), **outputs)
        outputs |= attach(
            {name: outputs[name] for name in outputs if name not in self.op.without_gradient},
            {name: known[name] for name in self.trainable},
            {name: known[name] for name in backward.saved_specs},
            functools.partial(backward.run, kernel, state),
        )
        return as_result(outputs)

    def _guarded_forward(self, kernel: Kernel, inputs: Tensors, grad: bool) -> tuple[dict[str, Tensor], Any]:
        checking = self.referee.wants_values_checked(kernel, FORWARD)
        with self.device.isolated(grad):
            if kernel not in self._forwards:
                self._forwards[kernel] = bind_forward(self.op, kernel, self.call)
            inputs = {name: make_contiguous(tensor) for name, tensor in inputs.items()}
            with inputs_unchanged(inputs, is_observed()) if checking else UNWATCHED:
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
        # A differentiable kernel's own graph may serve the next call, and the diagnostics must see every call.
        if (self.trainable and kernel.differentiable) or is_observed():
            return
        is_direct = STATE not in kernel.features and all(tensor.is_contiguous() for tensor in inputs.values())
        if not is_direct or not self.referee.is_trusted(kernel, FORWARD):
            return
        if (expected := private.fingerprint(as_result(outputs))) is not None:
            self.shortcut = Shortcut(kernel, self._forwards[kernel], self.device, expected)


def as_result(outputs: Mapping[str, Any]) -> Any:
    values = tuple(outputs.values())
    return values if len(values) > 1 else values[0]
