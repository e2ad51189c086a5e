"""What has been learnt about each kernel, per class of call: trusted, quarantined, or not yet known."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from normdispatch.dispatch.cache import MOST_ENTRIES, plan_cache, put_bounded
from normdispatch.dispatch.contract import Kernel

FORWARD = "forward"
BACKWARD = "backward"

# Inputs that are all zeros or NaN prove nothing. Past this many, checking costs more than it is likely to find.
_MOST_INCONCLUSIVE_CHECKS = 4

Subject = tuple[Kernel, str, str]  # kernel, phase, class of call

_checks_left: dict[Hashable, Any] = {}
_quarantined: dict[Hashable, Any] = {}


def is_trusted(subject: Subject) -> bool:
    return bool(_checks_left.get(subject, _MOST_INCONCLUSIVE_CHECKS) <= 0)


def record_check(subject: Subject, conclusive: bool) -> None:
    left = 0 if conclusive else _checks_left.get(subject, _MOST_INCONCLUSIVE_CHECKS) - 1
    put_bounded(_checks_left, subject, left, 4 * MOST_ENTRIES)


def quarantine(subject: Subject, reason: str) -> None:
    # If the bound ever lifts this quarantine, the kernel must earn its trust again.
    _checks_left.pop(subject, None)
    put_bounded(_quarantined, subject, reason, 4 * MOST_ENTRIES)
    plan_cache.invalidate()


def quarantine_reason(subject: Subject) -> str | None:
    return _quarantined.get(subject)


def forget_health() -> None:
    _checks_left.clear()
    _quarantined.clear()
    plan_cache.invalidate()
