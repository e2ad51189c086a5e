"""The cache of plans, apart from them so that whatever makes a plan stale can drop it."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

# Decoding brings a new shape at every step, so whatever is kept per signature or per class has a bound.
MOST_ENTRIES = 1024


class PlanCache:
    __slots__ = ("generation", "plans")

    def __init__(self) -> None:
        self.plans: dict[Hashable, Any] = {}
        self.generation = 0  # for what outlives its plan's place here, as a pending backward does

    def invalidate(self) -> None:
        """A new dict, not a cleared one: a plan that another thread is still building lands in the old one."""
        self.plans = {}
        self.generation += 1


plan_cache = PlanCache()


def put_bounded(entries: dict[Hashable, Any], key: Hashable, value: Any, most: int = MOST_ENTRIES) -> None:
    """Drop the older half when full. Each step is atomic, so threads need no lock."""
    if len(entries) >= most:
        for stale in list(entries)[: most // 2]:
            entries.pop(stale, None)
    entries[key] = value
