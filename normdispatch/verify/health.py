"""Whether each kernel has passed or failed in each class of call, and when it is due another check."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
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


# A cache that grows at each token would otherwise be checked at each.
_MOST_SMALL_GROWTHS, _LARGE_GROWTH = 3, 1.125
_SCRAMBLE = 0x9E3779


class Record:
    """A caller that trusts the kernel lowers `credit` at each call, and asks `is_check_due` once none is left."""

    __slots__ = ("_granted", "_largest", "_small_growths", "_undecided", "calls", "credit", "has_passed")

    def __init__(self) -> None:
        self.has_passed = False
        self.calls = 0  # They are counted up to the last check.
        self.credit = 0  # So many more calls may go unchecked.
        self._granted = self._largest = self._small_growths = self._undecided = 0

    def is_check_due(self, size: int) -> bool:
        """Count a call of so many values."""
        self.credit -= 1
        is_larger = size > self._largest * (1 if self._small_growths < _MOST_SMALL_GROWTHS else _LARGE_GROWTH)
        return self.credit < 0 or is_larger

    def add_check(self, size: int, is_conclusive: bool) -> None:
        """A gap is from half to all of the calls so far, or an eighth of those in which nothing could show a fault."""
        since_last = max(self._granted - self.credit, 1)
        self.has_passed |= is_conclusive
        self.calls += since_last
        self._undecided = 0 if is_conclusive else self._undecided + (since_last if self._undecided else 1)
        # With gaps of one parity, some of a model's layers would never be the one that is checked.
        uneven = self.calls - (self.calls * _SCRAMBLE >> 16) % (self.calls // 2 + 1)
        self.credit = self._granted = uneven if is_conclusive else self._undecided // 8
        self._small_growths += self._largest < size <= self._largest * _LARGE_GROWTH
        self._largest = max(self._largest, size)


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
