"""All that a repeat of a call needs, once its kernel is trusted and there is nothing to copy."""

from __future__ import annotations

import functools
from collections.abc import Hashable

from normdispatch.dispatch.binding import BoundForward
from normdispatch.dispatch.contract import Kernel
from normdispatch.dispatch.device import Device, card_of
from normdispatch.dispatch.health import FORWARD
from normdispatch.dispatch.paddle_private import call_isolated, is_isolation_needed
from normdispatch.dispatch.statistics import served_tally


class Shortcut:
    __slots__ = ("expected", "function", "kernel", "options", "pick", "tally")

    def __init__(self, kernel: Kernel, bound: BoundForward, device: Device, expected: Hashable) -> None:
        self.kernel = kernel
        self.function, self.pick, self.options = bound
        if is_isolation_needed():
            self.function = functools.partial(call_isolated, card_of(device), False, self.function)
        self.expected = expected  # the fingerprint of a result that passed the guard
        self.tally = served_tally(kernel.op, kernel.backend, FORWARD)
