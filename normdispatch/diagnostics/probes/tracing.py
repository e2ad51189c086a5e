"""Following one case through the dispatcher: who served, who lost and why, and who is running now."""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterator
from typing import NamedTuple

from normdispatch.diagnostics.findings import NO_KERNEL, Loss
from normdispatch.diagnostics.worker import note
from normdispatch.dispatch.contract import ANY_DEVICE, Kernel
from normdispatch.dispatch.health import BACKWARD, FORWARD
from normdispatch.dispatch.referee import Referee
from normdispatch.dispatch.registry import inventory


class Step(NamedTuple):
    referee: Referee
    kernel: Kernel
    phase: str


class Trace:
    def __init__(self, case: str, barred: Collection[Kernel] = ()) -> None:
        self.case, self.barred = case, barred
        self._served: dict[str, list[Step]] = {FORWARD: [], BACKWARD: []}
        self._passed_over: list[Referee] = []
        self.begin(FORWARD)

    def begin(self, phase: str) -> None:
        """The direction of the case. Batch norm's backward is made of steps that run forward."""
        self.phase = self.running_phase = phase
        self.running: Kernel | None = None
        self.failure: Exception | None = None  # of the kernel that is running
        self._announce()

    def admits(self, kernel: Kernel) -> bool:
        return kernel not in self.barred

    def on_running(self, kernel: Kernel, phase: str) -> None:
        self.running, self.failure = kernel, None
        self.running_phase = BACKWARD if phase == BACKWARD else self.phase  # an own graph is tried within the forward
        self._announce()

    def on_served(self, referee: Referee, kernel: Kernel | None, phase: str) -> None:
        if kernel is None:
            self._passed_over.append(referee)
        else:
            self._served[self.phase].append(Step(referee, kernel, phase))
        self.running = None
        self._announce()

    def on_failed(self, error: Exception) -> None:
        self.failure = error

    def _announce(self) -> None:
        kernel = {"backend": self.running.backend, "op": self.running.op} if self.running else {}
        note(("running", {"case": self.case, "phase": self.running_phase, **kernel}))

    def served(self) -> list[Step]:
        steps = self._served[self.phase]
        if steps or self.phase == FORWARD:
            return steps
        # Paddle's engine ran the kernel's own graph, unseen by the dispatcher.
        return [step._replace(phase=BACKWARD) for step in self._served[FORWARD] if step.kernel.differentiable]

    def kernels(self) -> list[Kernel]:
        """All that have served, the latest first."""
        return list(dict.fromkeys(step.kernel for steps in reversed(self._served.values()) for step in steps))

    def calls(self) -> dict[str, int]:
        return dict(collections.Counter(step.kernel.backend for step in self.served()))

    def losses(self) -> tuple[Loss, ...]:
        forward = {step.referee: step.kernel for step in self._served[FORWARD]}
        losses = [
            loss
            for referee, winner, phase in self.served()
            for loss in _losses(referee, winner, phase, forward.get(referee))
        ]
        for referee in self._passed_over if self.phase == FORWARD else ():
            losses += [it for it in _losses(referee, None, FORWARD, None) if it.kind in ("failed", "refused")]
        return tuple(dict.fromkeys(losses))


def _losses(referee: Referee, winner: Kernel | None, phase: str, forward: Kernel | None) -> Iterator[Loss]:
    for backend, kernel, refusal in referee.candidates:
        obstacle = kernel and referee.obstacle(kernel, phase, forward)
        failure = kernel and referee.failure(kernel, phase)
        if referee.leaves_to_steps(backend, phase):
            continue
        if failure:
            yield Loss(backend, failure, "failed")
        elif winner is not None and backend == winner.backend:
            continue
        elif kernel is None or not _is_for_device(kernel, referee):
            yield Loss(backend, str(refusal), "absent")
        elif refusal or obstacle:
            yield Loss(backend, str(refusal or obstacle), "refused")
        elif winner is not None:
            yield Loss(backend, f"ranks below {winner.backend}", "outranked")
    candidates = {candidate.backend for candidate in referee.candidates}
    for kernel in inventory().kernels:
        if kernel.backend not in candidates and not referee.op.fuses and _is_for_device(kernel, referee):
            yield Loss(kernel.backend, NO_KERNEL + referee.op.name, "no kernel")


def _is_for_device(kernel: Kernel, referee: Referee) -> bool:
    return referee.device.name in kernel.devices or ANY_DEVICE in kernel.devices
