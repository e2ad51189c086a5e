"""Halving a list of names until each one that is left is needed."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence


def needed(names: Sequence[str], cures: Callable[[Sequence[str]], bool]) -> list[str]:
    """Return names that cure together, and not without any one. All the names must cure. Earlier ones are preferred."""
    found: list[str] = []
    while names and not cures(found):
        # The last name of the shortest prefix that cures is needed, and none after it is.
        last = bisect.bisect_left(range(len(names) - 1), True, key=lambda end: cures([*found, *names[: end + 1]]))
        found.append(names[last])
        names = names[:last]
    # Moving one kernel to the CPU can move others, so a name that was found later may have made one needless.
    while spare := next((name for name in found if cures([it for it in found if it != name])), None):
        found.remove(spare)
    return found
