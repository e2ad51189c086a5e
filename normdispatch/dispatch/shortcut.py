"""All that a repeat of a call needs, once its kernel is trusted and there is nothing to copy or attach."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from paddle import Tensor

from normdispatch.dispatch.binding import BoundForward
from normdispatch.dispatch.contract import Kernel
from normdispatch.dispatch.device import CPU, Device
from normdispatch.dispatch.health import FORWARD
from normdispatch.dispatch.paddle_private import likeness_test
from normdispatch.dispatch.registry import COMPOSED
from normdispatch.dispatch.statistics import served_tally


class Shortcut:
    __slots__ = ("function", "is_as_expected", "kernel", "options", "pick", "tally")

    def __init__(self, kernel: Kernel, bound: BoundForward, device: Device, good_outputs: Sequence[Tensor]) -> None:
        self.kernel = kernel
        function, self.pick, self.options = bound
        needs_isolation = device.name != CPU or kernel.backend == COMPOSED
        self.function = _isolated(function, device) if needs_isolation else function
        tests = [likeness_test(output) for output in good_outputs]
        self.is_as_expected = tests[0] if len(tests) == 1 else _each(tests)
        self.tally = served_tally(kernel.op, kernel.backend, FORWARD)


def _isolated(function: Callable[..., Any], device: Device) -> Callable[..., Any]:
    def run(*arguments: Any) -> Any:
        with device.isolated():
            return function(*arguments)

    return run


def _each(tests: Sequence[Callable[[Any], bool]]) -> Callable[[Any], bool]:
    def test_each(result: Any) -> bool:
        is_sized = type(result) is tuple and len(result) == len(tests)
        return is_sized and all(test(output) for test, output in zip(tests, result, strict=True))

    return test_each
