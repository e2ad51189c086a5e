"""All that a repeat of a call needs, once its kernel is trusted and there is nothing to copy."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from normdispatch.dispatch.binding import BoundForward
from normdispatch.dispatch.contract import Kernel
from normdispatch.dispatch.device import Device
from normdispatch.dispatch.health import FORWARD
from normdispatch.dispatch.paddle_private import is_isolation_needed
from normdispatch.dispatch.statistics import served_tally


class Shortcut:
    __slots__ = ("expected", "function", "kernel", "options", "pick", "tally")

    def __init__(self, kernel: Kernel, bound: BoundForward, device: Device, expected: Hashable) -> None:
        self.kernel = kernel
        function, self.pick, self.options = bound
        self.function = _isolated(function, device) if is_isolation_needed() else function
        self.expected = expected  # the fingerprint of a result that passed the guard
        self.tally = served_tally(kernel.op, kernel.backend, FORWARD)


def _isolated(function: Callable[..., Any], device: Device) -> Callable[..., Any]:
    def run(*arguments: Any) -> Any:
        with device.isolated():
            return function(*arguments)

    return run
