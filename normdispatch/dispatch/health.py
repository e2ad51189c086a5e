"""What has been learnt about each kernel, per class of call: passed, quarantined, or not yet known."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from normdispatch.dispatch.cache import MOST_ENTRIES, plan_cache, put_bounded
from normdispatch.dispatch.contract import Kernel

FORWARD = "forward"
BACKWARD = "backward"

_MOST_SUBJECTS = 4 * MOST_ENTRIES

Subject = tuple[Kernel, str, str]  # kernel, phase, class of call


@dataclass
class _Probation:
    passed: bool = False
    calls: int = 0
    next_check: int = 0


_probations: dict[Hashable, Any] = {}
_quarantined: dict[Hashable, Any] = {}


def _probation(subject: Subject) -> _Probation:
    probation: _Probation | None = _probations.get(subject)
    if probation is None:
        put_bounded(_probations, subject, probation := _Probation(), _MOST_SUBJECTS)
    return probation


def has_passed(subject: Subject) -> bool:
    return _probation(subject).passed


def is_check_due(subject: Subject) -> bool:
    """Counts a call of a kernel that has not passed yet."""
    probation = _probation(subject)
    probation.calls += 1
    return probation.calls > probation.next_check


def record_check(subject: Subject, conclusive: bool) -> None:
    """Zeros and NaNs prove nothing. Giving up would let a warm-up on zeros clear a broken kernel, so back off."""
    probation = _probation(subject)
    probation.passed |= conclusive
    probation.next_check = probation.calls + probation.calls // 8  # about a hundred checks in a million calls


def quarantine(subject: Subject, reason: str) -> None:
    # If the bound ever lifts this quarantine, the kernel must pass again.
    _probations.pop(subject, None)
    put_bounded(_quarantined, subject, reason, _MOST_SUBJECTS)
    plan_cache.invalidate()


def release(subjects: Iterable[Subject]) -> None:
    for subject in subjects:
        _quarantined.pop(subject, None)
    plan_cache.invalidate()


def quarantine_reason(subject: Subject) -> str | None:
    return _quarantined.get(subject)


def forget_health() -> None:
    _probations.clear()
    _quarantined.clear()
    plan_cache.invalidate()
