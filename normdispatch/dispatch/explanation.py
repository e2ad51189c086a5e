"""`explain`: which backend a call would get, and why each of the others lost."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from normdispatch.dispatch.contract import Call, Kernel
from normdispatch.dispatch.device import Device
from normdispatch.dispatch.dispatcher import interceptor
from normdispatch.dispatch.health import BACKWARD, FORWARD
from normdispatch.dispatch.op import OPS
from normdispatch.dispatch.plan import Plan
from normdispatch.dispatch.registry import COMPOSED, inventory
from normdispatch.dispatch.tensors import zeros

Function = TypeVar("Function", bound=Callable[..., Any])

_STEPS = "_normdispatch_steps"


class Verdict(NamedTuple):
    backend: str
    reason: str | None  # why it lost; None for the winner


@dataclass(frozen=True)
class Explanation:
    op: str
    device: str
    backend: str | None  # None if no backend can serve the call
    candidates: tuple[Verdict, ...]
    backward_backend: str | None = None  # None if no input needs a gradient
    backward_candidates: tuple[Verdict, ...] = ()
    later_steps: tuple[Explanation, ...] = ()  # for a function, such as attention, that is made of several ops

    def __str__(self) -> str:
        lines = [f"{self.op} on {self.device}: {self.backend or 'no backend'}", *_lines(self.candidates)]
        if self.backward_candidates:
            lines += [f"backward: {self.backward_backend or 'no backend'}", *_lines(self.backward_candidates)]
        return "\n".join([*lines, *map(str, self.later_steps)])


class _Intercepted(BaseException):
    """Not an Exception, so that no handler between `explain` and the dispatcher swallows it."""


def made_of_steps(count: int) -> Callable[[Function], Function]:
    """Marks a function whose ops change nothing, so that `explain` can follow it through `count` of them."""

    def mark(function: Function) -> Function:
        setattr(function, _STEPS, count)
        return function

    return mark


def explain(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Explanation:
    """Explain the first op that `function(*arguments, **keywords)` dispatches, without running its kernel."""

    steps: list[Explanation] = []
    passed_over: list[Explanation] = []

    def intercept(call: Call, device: Device, plan: Plan | str) -> Any:
        step = _explain_bypass(call, device, plan) if isinstance(plan, str) else _explain_plan(plan)
        if OPS[call.op].fuses and step.backend is None:
            if any(kernel.op == call.op for kernel in inventory().kernels):
                passed_over.append(step)
            return None
        steps.append(step)
        if isinstance(plan, str) or len(steps) == getattr(function, _STEPS, 1):
            raise _Intercepted
        (spec,) = call.outputs.values()
        stand_in = zeros(spec.shape, spec.dtype, device.place)
        stand_in.stop_gradient = not call.needs_grad
        return stand_in

    if not callable(function):
        raise TypeError(f"function must be an op such as normdispatch.rms_norm, not {type(function).__name__}")
    token = interceptor.set(intercept)
    try:
        function(*arguments, **keywords)
    except _Intercepted:
        return replace(steps[0], later_steps=(*steps[1:], *passed_over))
    finally:
        interceptor.reset(token)
    raise ValueError(f"{getattr(function, '__name__', type(function).__name__)} made no call to a normdispatch op")


def _explain_bypass(call: Call, device: Device, reason: str) -> Explanation:
    verdicts = tuple(Verdict(name, None if name == COMPOSED else reason) for name in inventory().backends)
    return Explanation(call.op, str(device), COMPOSED, verdicts, COMPOSED if call.needs_grad else None)


def _explain_plan(plan: Plan) -> Explanation:
    forward, verdicts = _judge(plan, FORWARD, None)
    backward, backward_verdicts = (
        _judge(plan, BACKWARD, forward) if plan.trainable and (forward or not plan.op.fuses) else (None, ())
    )
    names = [None if kernel is None else kernel.backend for kernel in (forward, backward)]
    return Explanation(plan.call.op, str(plan.device), names[0], verdicts, names[1], backward_verdicts)


def _judge(plan: Plan, phase: str, forward: Kernel | None) -> tuple[Kernel | None, tuple[Verdict, ...]]:
    winner, verdicts = None, []
    for backend, kernel, reason in plan.referee.candidates:
        if kernel is not None and reason is None:
            reason = plan.referee.obstacle(kernel, phase, forward)
            if reason is None and winner is not None:
                reason = f"ranks below {winner.backend}"
            elif reason is None:
                winner = kernel
        verdicts.append(Verdict(backend, reason))
    return winner, tuple(verdicts)


def _lines(verdicts: tuple[Verdict, ...]) -> list[str]:
    width = max(len(verdict.backend) for verdict in verdicts)
    return [f"  {backend:<{width}}  {reason or 'chosen'}" for backend, reason in verdicts]
