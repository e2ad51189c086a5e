"""Counts of the calls that each backend served, and of the failures that moved a call elsewhere."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from normdispatch.verify.terms import BACKWARD, FORWARD


class Tally:
    """`count += 1` on a slot never yields the GIL, so threads lose no counts."""

    __slots__ = ("count", "reason")

    def __init__(self) -> None:
        self.count = 0
        self.reason = ""


@dataclass(frozen=True)
class Fallback:
    op: str
    backend: str
    phase: str
    reason: str  # This is the latest reason of its kind.
    count: int


@dataclass(frozen=True)
class Stats:
    calls: dict[tuple[str, str], int]  # The keys are (op, backend).
    backward_calls: dict[tuple[str, str], int]
    fallbacks: tuple[Fallback, ...]

    def __str__(self) -> str:
        served = sorted({*self.calls, *self.backward_calls})
        width = max([27, *(len(op) + 2 for op, _ in served)])
        lines = [f"{'op':<{width}}{'backend':<19}{'forward':>10}{'backward':>10}"] if served else ["no calls"]
        for op, backend in served:
            forward, backward = self.calls.get((op, backend), 0), self.backward_calls.get((op, backend), 0)
            lines.append(f"{op:<{width}}{backend:<19}{forward:>10}{backward:>10}")
        lines += [f"fell back from {f.backend} {f.op} {f.phase} ({f.count}x): {f.reason}" for f in self.fallbacks]
        return "\n".join(lines)


_served: dict[tuple[str, str, str], Tally] = {}
_failed: dict[tuple[str, str, str, str], Tally] = {}

# Each brings the tallies up to date with calls that were counted elsewhere.
collectors: list[Callable[[], None]] = []


def served_tally(op: str, backend: str, phase: str) -> Tally:
    key = op, backend, phase
    return _served.get(key) or _served.setdefault(key, Tally())


def count_fallback(op: str, backend: str, phase: str, kind: str, reason: str) -> None:
    tally = _failed.setdefault((op, backend, phase, kind), Tally())
    tally.reason = reason
    tally.count += 1


def _collect() -> None:
    for collector in collectors:
        collector()


def stats() -> Stats:
    """A snapshot of the calls per op and backend, and of the fallbacks with their reasons."""
    _collect()
    served = [(key, tally.count) for key, tally in _served.copy().items() if tally.count]
    return Stats(
        calls={(op, backend): count for (op, backend, phase), count in served if phase == FORWARD},
        backward_calls={(op, backend): count for (op, backend, phase), count in served if phase == BACKWARD},
        fallbacks=tuple(Fallback(*key[:3], tally.reason, tally.count) for key, tally in _failed.copy().items()),
    )


def reset_stats() -> None:
    """Set every count to zero."""
    _collect()
    for tally in _served.copy().values():  # Plans hold these objects, so they must stay.
        tally.count = 0
    _failed.clear()
