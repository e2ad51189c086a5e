"""The result of one case in one direction, and groups of cases run in child processes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from normdispatch.diagnostics.children import ERROR, Children, Job, Outcome
from normdispatch.diagnostics.findings import OK, RAISES, Loss
from normdispatch.dispatch.contract import FORWARD

REFUSED = "refused"


@dataclass(frozen=True)
class Trial:
    case: str
    phase: str
    status: str  # It is as a Cell's, or REFUSED if the backend under test did not take the call.
    detail: str = ""
    error: float | None = None
    calls: dict[str, int] = field(default_factory=dict)
    losses: tuple[Loss, ...] = ()
    backend: str | None = None  # This and `op` are those of the kernel at fault.
    op: str | None = None
    call: str = ""  # This shows the case's arguments.
    kernel: str | None = None  # This is the key of the kernel at fault.
    served: Sequence[str] = ()  # These are the keys of the kernels that served, of the backend under test.
    declined: dict[str, str] = field(default_factory=dict)  # By key, this says why its other kernels did not.

    @property
    def has_failed(self) -> bool:
        return self.status not in (OK, REFUSED)


class Group(NamedTuple):
    """Cases that share a job. A crash ends it, since a new child for each case would take many minutes."""

    device: str
    cases: Sequence[str]


def run_groups(children: Children, title: str, groups: Sequence[Group], backend: str | None) -> list[list[Trial]]:
    """With a backend, it alone is tested. Without, each call goes where a user's would."""
    function = "normdispatch.diagnostics.probes.cases:run_cases"
    jobs = [Job(function, {"device": device, "names": list(cases), "backend": backend}) for device, cases in groups]
    return [_trials(group, outcome) for group, outcome in zip(groups, children.run(title, jobs), strict=True)]


def _trials(group: Group, outcome: Outcome) -> list[Trial]:
    trials = []
    running: dict[str, Any] = {"case": group.cases[0], "phase": FORWARD}
    for kind, content in outcome.notes:
        if kind == "running":
            running = content
        else:
            trials.append(Trial(**content | {"losses": tuple(Loss(**loss) for loss in content["losses"])}))
    if outcome.failure == ERROR:
        trials.append(Trial(**running, status=RAISES, detail=outcome.detail))
    elif outcome.failure:
        trials.append(Trial(**running, status=outcome.failure, detail=f"the process {outcome.detail}"))
    return trials
