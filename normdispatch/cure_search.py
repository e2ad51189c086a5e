"""The one search for the fewest remedies that cure a fault. The doctor, the report and the predictor's guard use it."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")


def find_cure(propose: Callable[[list[T]], Iterable[T]], suffices: Callable[[list[T]], bool]) -> list[T]:
    """Return remedies that do as well together as all that were proposed, and not without any one of them.

    `propose` gets the remedies so far, and gives more while faults are left, since fixing one can uncover the next.
    Earlier ones are preferred.
    """
    tried: list[T] = []
    while more := [it for it in dict.fromkeys(propose(tried)) if it not in tried]:
        tried = [*tried, *more]
    return _needed(tried, suffices)


def _needed(left: Sequence[T], suffices: Callable[[list[T]], bool]) -> list[T]:
    found: list[T] = []
    while left and not suffices(found):
        # The last remedy of the shortest prefix that suffices is needed, and none after it is.
        last = bisect.bisect_left(range(len(left) - 1), True, key=lambda end: suffices([*found, *left[: end + 1]]))
        found.append(left[last])
        left = left[:last]
    # Moving one kernel to the CPU can move others, so a remedy that was found later may have made one needless.
    while spare := next((one for one in found if suffices([it for it in found if it != one])), None):
        found.remove(spare)
    return found[::-1]
