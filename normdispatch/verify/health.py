"""Whether each kernel has passed or failed in each class of call, and when it is due another check."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

# Decoding brings a new shape at every step, so whatever is kept per signature or per class has a bound.
MOST_ENTRIES = 1024


def put_bounded(entries: dict[Any, Any], key: Hashable, value: Any, most: int = MOST_ENTRIES) -> None:
    """Drop the older half when full. Each step is atomic, so threads need no lock."""
    if len(entries) >= most:
        for stale in list(entries)[: most // 2]:
            entries.pop(stale, None)
    entries[key] = value


class OfAnOp(Protocol):
    @property
    def op(self) -> str: ...

    def __hash__(self) -> int: ...


Subject = tuple[OfAnOp, str, str]  # These are a kernel, a phase and a class of call.

# Whoever caches a choice of kernel adds a function here, to hear that the choice may no longer hold.
listeners: list[Callable[[], None]] = []


@dataclass
class Record:
    has_passed: bool = False
    calls: int = 0  # They are counted until it has passed.
    next_check: int = 0

    def is_check_due(self) -> bool:
        self.calls += 1
        return self.calls > self.next_check

    def add_check(self, is_conclusive: bool) -> None:
        """If nothing can show a fault, giving up would clear a broken kernel, so the checks only grow rarer."""
        self.has_passed |= is_conclusive
        self.next_check = self.calls + self.calls // 8  # That makes about a hundred checks in a million calls.


_records: dict[Subject, Record] = {}
_quarantined: dict[Subject, str] = {}


def record_of(subject: Subject) -> Record:
    record = _records.get(subject)
    if record is None:
        put_bounded(_records, subject, record := Record(), 4 * MOST_ENTRIES)
    return record


def quarantine(subject: Subject, reason: str) -> None:
    _records.pop(subject, None)  # If the bound ever lifts this quarantine, the kernel must pass again.
    put_bounded(_quarantined, subject, reason, 4 * MOST_ENTRIES)
    _tell_listeners()


def release(subjects: Iterable[Subject]) -> None:
    for subject in subjects:
        _quarantined.pop(subject, None)
    _tell_listeners()


def quarantine_reason(subject: Subject) -> str | None:
    return _quarantined.get(subject)


def forget_health(op: str | None = None) -> None:
    """Forget the passes and quarantines of one op's kernels, or of all."""
    for table in (_records, _quarantined):
        for subject in list(table):
            if op in (None, subject[0].op):
                table.pop(subject, None)
    _tell_listeners()


def _tell_listeners() -> None:
    for listener in listeners:
        listener()
