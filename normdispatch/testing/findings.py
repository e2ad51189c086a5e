"""What a check finds, as plain data. The field names are those of its JSON."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from dataclasses import dataclass, field

from normdispatch.testing.machine import Machine

OK, WRONG, RAISES, CRASH, HANG, REFUSED, RUNNING = "ok", "wrong", "raises", "crash", "hang", "refused", "running"
PASSED, FAILED, NOT_RUN = "passed", "failed", "not run"
FATAL = (CRASH, HANG)
NO_KERNEL = "has no kernel for "


@dataclass(frozen=True)
class Loss:
    """Why a backend did not serve some calls."""

    backend: str
    reason: str
    kind: str  # "failed", "refused", "outranked", "no kernel", or "absent": off, or meant for another device


@dataclass(frozen=True)
class Trial:
    """One case in one direction."""

    case: str
    phase: str
    status: str  # OK, WRONG, RAISES, CRASH, HANG, RUNNING, or REFUSED if the backend under test did not take the call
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


@dataclass(frozen=True)
class Row:
    """What a check counted for one op and dtype."""

    device: str
    op: str
    dtype: str
    passed: int
    failed: int
    not_run: int
    refusals: dict[str, int]  # cases by reason
    forward_error: float | None
    backward_error: float | None  # None if the backend ran no backward


@dataclass(frozen=True)
class Verdict:
    """What a check found for one kernel."""

    device: str
    backend: str
    op: str
    name: str
    status: str  # PASSED, FAILED or NOT_RUN
    dtypes: tuple[str, ...]  # those of the cases that it ran
    passed: int
    failed: int
    detail: str  # why it did not run

    def sentence(self, checked_backend: str) -> str:
        label = f"{self.op} ({self.name})" if self.name and self.name != self.op else self.op
        label += f" of {self.backend}" if self.backend != checked_backend else ""
        count = f"{self.failed} of " * bool(self.failed) + count_cases(self.passed + self.failed)
        return f"{label}: " + (self.detail or f"{count} in {', '.join(self.dtypes)}")


@dataclass(frozen=True)
class Failure:
    device: str
    case: str
    phase: str
    status: str
    op: str | None  # of the kernel at fault, which for batch norm is a step
    detail: str
    reproduction: str  # lines of Python

    @property
    def title(self) -> str:
        return f"{self.status.upper()}: {self.case}, {self.phase}, on {self.device}"

    @property
    def cause(self) -> str:
        is_a_step = self.op is not None and self.op.partition(".")[0] == self.case.partition("/")[0] != self.op
        return f"in {self.op}: {self.detail}" if is_a_step else self.detail


@dataclass(frozen=True)
class Check:
    backend: str
    passed: bool
    cases_run: int
    rows: tuple[Row, ...]
    failures: tuple[Failure, ...]
    notes: tuple[str, ...]
    machine: Machine
    kernels: tuple[Verdict, ...] = ()

    @property
    def conclusion(self) -> str:
        if self.passed:
            return f"PASSED: {self.backend} got all of {count_cases(self.cases_run)} right."
        if failed := sum(row.failed for row in self.rows):
            return f"FAILED: {self.backend} failed {failed} of {count_cases(self.cases_run)}."
        cause = f"a kernel of {self.backend} was skipped" if self.cases_run else f"no case ran on {self.backend}"
        return f"FAILED: {cause}."


def count_cases(count: int) -> str:
    return "1 case" if count == 1 else f"{count} cases"


def commonest_refusals(rows: Sequence[Row]) -> list[tuple[str, int]]:
    return sum((collections.Counter(row.refusals) for row in rows), collections.Counter[str]()).most_common(10)
