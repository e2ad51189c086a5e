"""Running the backward of one signature of call, on the first kernel whose gradients pass the guard."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from normdispatch.dispatch.arguments import check_unchanged_since_forward
from normdispatch.dispatch.binding import specialised
from normdispatch.dispatch.cache import plan_cache
from normdispatch.dispatch.contract import Kernel
from normdispatch.dispatch.copies import differentiable_operand, make_contiguous
from normdispatch.dispatch.device import card_of
from normdispatch.dispatch.fallbacks import fallback_kernels
from normdispatch.dispatch.guard import UNWATCHED, StructureCheck, check_no_alias, inputs_unchanged
from normdispatch.dispatch.health import BACKWARD
from normdispatch.dispatch.op import STATE, Tensors
from normdispatch.dispatch.paddle_private import call_isolated, fingerprint
from normdispatch.dispatch.referee import Failure, Referee, is_observed
from normdispatch.dispatch.statistics import Tally, served_tally


class _Repeat(NamedTuple):
    """A backward that needs no more choosing, copying or checking of values."""

    situation: Hashable  # the forward kernel, and the gradients and saved tensors that it was given
    generation: int  # of the plan cache, which any quarantine or change of settings ends
    kernel: Kernel
    tally: Tally


class BackwardPlan:
    def __init__(self, referee: Referee, kernels: Sequence[Kernel]) -> None:
        self.referee, self.op, self.call, self.device = referee, referee.op, referee.call, referee.device
        self._kernels, self._card = kernels, card_of(self.device)
        self._functions: dict[Kernel, Callable[..., Any]] = {}
        specs = {**self.call.inputs, **self.call.outputs}
        self.saved_specs = {name: specs[name] for name in self.op.saved(self.call)}
        gradients = self.op.gradient_specs(self.call)
        wanted = {name: spec if spec and spec.needs_grad else None for name, spec in gradients.items()}
        self._check_gradients = StructureCheck(wanted, self.device)
        self._repeat: _Repeat | None = None

    def run(self, forward: Kernel, state: Any, grads: Tensors, saved: Tensors, create_graph: bool) -> Tensors:
        """The gradient of each trainable input."""
        return call_isolated(self._card, create_graph, self._run, forward, state, grads, saved, create_graph)

    def _run(self, forward: Kernel, state: Any, grads: Tensors, saved: Tensors, create_graph: bool) -> Tensors:
        tensors = (*grads.values(), *saved.values())
        described = fingerprint(tensors)
        situation = forward, described, create_graph, *grads
        repeat, generation, failure = self._repeat, plan_cache.generation, None
        if repeat and repeat.situation == situation and repeat.generation == generation and not is_observed():
            try:
                gradients: Tensors = self._check_gradients(self._run_kernel(repeat.kernel, state, grads, saved))
            except Exception as error:
                self.referee.fail(repeat.kernel, BACKWARD, error)
                failure = Failure(repeat.kernel, error)
            else:
                repeat.tally.count += 1
                return self.op.input_gradients(self.call, gradients)
        kernel, gradients = self._choose_and_run(forward, state, grads, saved, create_graph, failure)
        are_plain = described is not None and all(tensor.is_contiguous() for tensor in tensors)
        if kernel and not create_graph and are_plain and self.referee.is_trusted(kernel, BACKWARD):
            self._repeat = _Repeat(situation, generation, kernel, served_tally(kernel.op, kernel.backend, BACKWARD))
        return self.op.input_gradients(self.call, gradients)

    def _choose_and_run(
        self, forward: Kernel, state: Any, grads: Tensors, saved: Tensors, create_graph: bool, failure: Failure | None
    ) -> tuple[Kernel | None, Tensors]:
        check_unchanged_since_forward(saved, self.saved_specs, self.device)
        prepare = differentiable_operand if create_graph else make_contiguous
        grads = {name: prepare(tensor) for name, tensor in grads.items()}
        if next(iter(self.call.outputs)) not in grads:
            return None, self.op.gradients_without_first_output(self.call, grads)
        saved = {name: prepare(tensor) for name, tensor in saved.items()}
        # Only Paddle's own ops can be differentiated again.
        kernels = fallback_kernels(self.op) if create_graph else self._kernels
        served: tuple[Kernel, Tensors] = self.referee.first_success(
            BACKWARD, kernels, forward, lambda kernel: (kernel, self._guarded(kernel, state, grads, saved)), failure
        )
        return served

    def _guarded(self, kernel: Kernel, state: Any, grads: Tensors, saved: Tensors) -> Tensors:
        if kernel not in self._functions:
            assert kernel.backward is not None
            self._functions[kernel] = specialised(kernel.backward, kernel, self.call)
        checking = self.referee.wants_values_checked(kernel, BACKWARD)
        watched = {**saved, **{f"the gradient of {name}": grad for name, grad in grads.items()}} if checking else {}
        with inputs_unchanged(watched, is_observed()) if checking else UNWATCHED:
            result = self._run_kernel(kernel, state, grads, saved)
        gradients = self._check_gradients(result)
        if checking:
            # Paddle accumulates into a gradient in place. An incoming one is not used again, and may be passed on.
            check_no_alias(saved, {f"the gradient of {name}": grad for name, grad in gradients.items()})
            self.referee.check_values(kernel, BACKWARD, self.op.sample_backward(self.call, grads, saved, gradients))
        return gradients

    def _run_kernel(self, kernel: Kernel, state: Any, grads: Tensors, saved: Tensors) -> Any:
        function = self._functions[kernel]
        if STATE in kernel.features:
            function = functools.partial(function, state=state)
        return self.op.run_backward(function, self.call, grads, saved)
