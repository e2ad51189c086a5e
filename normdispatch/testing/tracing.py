"""Following one case through the dispatcher: who served, who lost and why, and who is running now."""

from __future__ import annotations

import collections
import sys
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from normdispatch._paddle.tensors import Tensors
from normdispatch.dispatch.contract import ANY_DEVICE, BACKWARD, FORWARD, Kernel
from normdispatch.dispatch.op import Function
from normdispatch.dispatch.plan import SERVED_BY_STEPS, Plan
from normdispatch.dispatch.registry import inventory
from normdispatch.testing.findings import NO_KERNEL, RUNNING, Loss, Trial
from normdispatch.testing.machine import key_of
from normdispatch.verify.statistics import Tally

# It hears of each kernel before that runs, since the kernel may crash.
Announce = Callable[[Trial], None]


class Step(NamedTuple):
    plan: Plan
    kernel: Kernel
    phase: str


class Trace:
    def __init__(self, case: str, announce: Announce, barred: Collection[Kernel] = ()) -> None:
        self.case, self.announce, self.barred, self.call = case, announce, barred, ""
        self._served: dict[str, list[Step]] = {FORWARD: [], BACKWARD: []}
        self.unfused: list[Plan] = []
        self.begin(FORWARD)

    def begin(self, phase: str) -> None:
        """This is the direction of the case. Batch norm's backward is made of steps that run forward."""
        self.phase = phase
        self.set_running(None)

    def make_plan(self, *arguments: Any) -> Plan:
        return _TracedPlan(self, *arguments)

    def set_running(self, kernel: Kernel | None) -> None:
        self.running = kernel
        self.failure: Exception | None = None  # This is the error of the kernel that is running.
        running = Trial(self.case, self.phase, RUNNING, call=self.call)
        self.announce(blamed(running, kernel) if kernel else running)

    def add(self, step: Step) -> None:
        self._served[self.phase].append(step)
        self.set_running(None)

    def served(self) -> list[Step]:
        return self._served[self.phase]

    def kernels(self) -> list[Kernel]:
        """All that have served, the latest first."""
        return list(dict.fromkeys(step.kernel for steps in reversed(self._served.values()) for step in steps))

    def calls(self) -> dict[str, int]:
        return dict(collections.Counter(step.kernel.backend for step in self.served()))

    def losses(self) -> tuple[Loss, ...]:
        forward = {step.plan: step.kernel for step in self._served[FORWARD]}
        losses = [it for plan, winner, phase in self.served() for it in _losses(plan, winner, phase, forward.get(plan))]
        for plan in self.unfused if self.phase == FORWARD else ():
            losses += [it for it in _losses(plan, None, FORWARD, None) if it.kind in ("failed", "refused")]
        return tuple(dict.fromkeys(losses))


class _TracedPlan(Plan):
    """It only wraps the kernels and the tallies, so a trusted call takes the same short way as a user's."""

    watched_values = sys.maxsize

    def __init__(self, trace: Trace, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._trace = trace
        self.kernels = [kernel for kernel in self.kernels if kernel not in trace.barred]

    def kernel_function(self, kernel: Kernel, phase: str) -> Function:
        self._trace.set_running(kernel)  # Its `prepare` runs now.
        function = super().kernel_function(kernel, phase)

        def announced(*arguments: Any, **keywords: Any) -> Any:
            self._trace.set_running(kernel)
            return function(*arguments, **keywords)

        return announced

    def tally(self, kernel: Kernel, phase: str) -> Tally:
        return _TracedTally(super().tally(kernel, phase), self._trace, Step(self, kernel, phase))

    def fail(self, kernel: Kernel, phase: str, error: Exception) -> None:
        self._trace.running, self._trace.failure = kernel, error
        super().fail(kernel, phase, error)

    def by_steps(self, inputs: Tensors) -> Any:
        self._trace.unfused.append(self)
        return super().by_steps(inputs)


class _TracedTally(Tally):
    def __init__(self, tally: Tally, trace: Trace, step: Step) -> None:
        self._tally, self._trace, self._step = tally, trace, step

    @property
    def count(self) -> int:
        return self._tally.count

    @count.setter
    def count(self, value: int) -> None:
        self._tally.count = value
        self._trace.add(self._step)


def blamed(trial: Trial, kernel: Kernel) -> Trial:
    return replace(trial, backend=kernel.backend, op=kernel.op, kernel=key_of(kernel))


def _losses(plan: Plan, winner: Kernel | None, phase: str, forward: Kernel | None) -> Iterator[Loss]:
    for backend, kernel, refusal in plan.candidates:
        objection = kernel and plan.objection(kernel, phase, forward)
        if failure := kernel and plan.quarantine_reason(kernel, phase):
            yield Loss(backend, failure, "failed")
        elif objection is SERVED_BY_STEPS or (winner is not None and backend == winner.backend):
            continue
        elif kernel is None or not _is_for_device(kernel, plan):
            yield Loss(backend, str(refusal), "absent")
        elif refusal or objection:
            yield Loss(backend, str(refusal or objection), "refused")
        elif winner is not None:
            yield Loss(backend, f"ranks below {winner.backend}", "outranked")
    candidates = {candidate.backend for candidate in plan.candidates}
    for kernel in inventory().kernels:
        if kernel.backend not in candidates and not plan.op.fallbacks.steps and _is_for_device(kernel, plan):
            yield Loss(kernel.backend, NO_KERNEL + plan.op.name, "no kernel")


def _is_for_device(kernel: Kernel, plan: Plan) -> bool:
    return plan.device.name in kernel.devices or ANY_DEVICE in kernel.devices
