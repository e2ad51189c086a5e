"""The plans, by the signature of their call."""

from collections.abc import Hashable
from typing import Any

from normdispatch.verify import health


class PlanCache:
    __slots__ = ("generation", "plans")

    def __init__(self) -> None:
        self.plans: dict[Hashable, Any] = {}
        self.generation = 0  # A pending backward outlives its plan's place here, and compares this instead.

    def invalidate(self) -> None:
        """The dict is replaced and not cleared, so that a plan that another thread is building lands in the old one."""
        self.plans = {}
        self.generation += 1


plan_cache = PlanCache()
health.listeners.append(plan_cache.invalidate)
