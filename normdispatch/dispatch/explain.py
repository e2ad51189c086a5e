"""`explain`: which backend a call would get, and why each of the others lost."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from normdispatch._paddle.tensors import zeros
from normdispatch.dispatch.contract import BACKWARD, COMPOSED, FORWARD, Kernel
from normdispatch.dispatch.plan import Arguments, Failure, Plan
from normdispatch.dispatch.registry import inventory
from normdispatch.dispatch.settings import scoped

Function = TypeVar("Function", bound=Callable[..., Any])

_STEPS = "_normdispatch_steps"


class Verdict(NamedTuple):
    backend: str
    reason: str | None  # This says why it lost, and is None for the winner.


@dataclass(frozen=True)
class Explanation:
    op: str
    device: str
    backend: str | None  # It is None if no backend can serve the call.
    candidates: tuple[Verdict, ...]
    backward_backend: str | None = None  # It is None if no input needs a gradient.
    backward_candidates: tuple[Verdict, ...] = ()
    later_steps: tuple[Explanation, ...] = ()  # A function such as attention is made of several ops.

    def __str__(self) -> str:
        lines = [f"{self.op} on {self.device}: {self.backend or 'no backend'}", *_lines(self.candidates)]
        if self.backward_candidates:
            lines += [f"backward: {self.backward_backend or 'no backend'}", *_lines(self.backward_candidates)]
        return "\n".join([*lines, *map(str, self.later_steps)])


class _Explained(BaseException):
    """It is not an Exception, so that no handler between `explain` and the dispatcher swallows it."""


def made_of_steps(count: int) -> Callable[[Function], Function]:
    """Marks a function whose ops change nothing, so that `explain` can follow it through `count` of them."""

    def mark(function: Function) -> Function:
        setattr(function, _STEPS, count)
        return function

    return mark


def explain(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Explanation:
    """Explain the first op that `function(*arguments, **keywords)` dispatches, without running its kernel."""

    steps: list[Explanation] = []
    unfused: list[Explanation] = []

    class ExplainingPlan(Plan):
        def forward(self, tensors: Arguments, failure: Failure | None = None) -> Any:
            step = _explain_plan(self)
            if self.op.fallbacks.steps and step.backend is None:
                if any(kernel.op == self.op.name for kernel in inventory().kernels):
                    unfused.append(step)
                return self.by_steps(self.op.named(tensors))
            steps.append(step)
            if self.bypass or self.op.fallbacks.steps or len(steps) == getattr(function, _STEPS, 1):
                raise _Explained
            (spec,) = self.call.outputs.values()
            result = zeros(spec.shape, spec.dtype, self.device.place)
            result.stop_gradient = not self.call.needs_grad
            return result

    if not callable(function):
        raise TypeError(f"function must be an op such as normdispatch.rms_norm, not {type(function).__name__}")
    try:
        with scoped(make_plan=ExplainingPlan):
            function(*arguments, **keywords)
    except _Explained:
        return replace(steps[0], later_steps=(*steps[1:], *unfused))
    raise ValueError(f"{getattr(function, '__name__', type(function).__name__)} made no call to a normdispatch op")


def _explain_plan(plan: Plan) -> Explanation:
    op, device = plan.op.name, str(plan.device)
    if plan.bypass:
        verdicts = tuple(Verdict(name, None if name == COMPOSED else plan.bypass) for name in inventory().backends)
        return Explanation(op, device, COMPOSED, verdicts, COMPOSED if plan.call.needs_grad else None)
    forward, verdicts = _judge(plan, FORWARD, None)
    has_backward = plan.trainable and (forward or not plan.op.fallbacks.steps)
    backward, backward_verdicts = _judge(plan, BACKWARD, forward) if has_backward else (None, ())
    names = [None if kernel is None else kernel.backend for kernel in (forward, backward)]
    return Explanation(op, device, names[0], verdicts, names[1], backward_verdicts)


def _judge(plan: Plan, phase: str, forward: Kernel | None) -> tuple[Kernel | None, tuple[Verdict, ...]]:
    winner, verdicts = None, []
    for backend, kernel, reason in plan.candidates:
        if kernel is not None and reason is None:
            reason = plan.objection(kernel, phase, forward)
            if reason is None and winner is not None:
                reason = f"ranks below {winner.backend}"
            elif reason is None:
                winner = kernel
        verdicts.append(Verdict(backend, reason))
    return winner, tuple(verdicts)


def _lines(verdicts: tuple[Verdict, ...]) -> list[str]:
    width = max(len(verdict.backend) for verdict in verdicts)
    return [f"  {backend:<{width}}  {reason or 'chosen'}" for backend, reason in verdicts]
