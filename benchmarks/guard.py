"""What the guard costs in time and memory, and how often it is right."""

from __future__ import annotations

import functools
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import paddle

import normdispatch as nd
from normdispatch.verify import health
from timing import Ratio, Scoreboard, megabytes

Call = Callable[[], paddle.Tensor]

_LONG_RUN = 600.0  # seconds of calls of one class
_TRIAL_CALLS = 3000
_LIMIT_MB = 100


def _data(*shape: int) -> paddle.Tensor:
    """It is drawn in place, so that no freed array hides what a check takes later."""
    tensor = paddle.empty(shape).uniform_(-2, 2)
    tensor.stop_gradient = False
    return tensor


@nd.op("benchmark.gated")
def _gated(x: paddle.Tensor, scale: paddle.Tensor) -> paddle.Tensor:
    return x * paddle.nn.functional.sigmoid(x * scale)


def _calls(times: int) -> dict[str, Callable[[], Call]]:
    def rows() -> paddle.Tensor:
        return _data(1024 * times, 2048)

    def of(function: Callable[..., paddle.Tensor], *arguments: object, **options: object) -> Call:
        return functools.partial(function, *arguments, **options)

    def vectors(count: int) -> list[paddle.Tensor]:
        return [_data(2048) for _ in range(count)]

    return {
        "rms_norm": lambda: of(nd.rms_norm, rows(), *vectors(1)),
        "layer_norm": lambda: of(nd.layer_norm, rows(), *vectors(2)),
        "group_norm": lambda: of(nd.group_norm, _data(1, 2048, 1024 * times), 32, *vectors(2)),
        "batch_norm": lambda: of(nd.batch_norm, rows(), paddle.zeros([2048]), paddle.ones([2048]), *vectors(2), True),
        "mask_add": lambda: of(nd.mask_add, rows(), _data(1, 2048)),
        "masked_softmax": lambda: of(nd.masked_softmax, rows(), _data(1, 2048)),
        "masked_mean": lambda: of(nd.masked_mean, rows(), rows() > 0),
        "attention": lambda: of(nd.attention, *(_data(1, 1024 * times, 4, 64) for _ in range(3)), causal=True),
        "decoding": lambda: of(nd.attention, _data(1, 1, 2, 128), *(_data(1, 13107 * times, 2, 128) for _ in range(2))),
        "a user's op": lambda: of(_gated, rows(), *vectors(1)),
    }


def _step(call: Call) -> None:
    result = call()
    result.backward(paddle.empty(result.shape).uniform_())


def _own_peak(name: str, times: int, verify: str) -> float:
    _step(functools.partial(nd.rms_norm, _data(2, 8)))  # The first call of any size loads libraries.
    nd.configure(verify=verify)
    call = _calls(times)[name]()
    before = megabytes("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    _step(call)
    return megabytes("VmHWM") - before


def memory(board: Scoreboard) -> None:
    """Each figure is from a new process, which has no freed memory that a check could reuse unseen."""
    board.section("The memory that a check adds to a first call and its backward")
    for name in _calls(1):
        for times in 1, 10:
            commands = ([sys.executable, __file__, name, str(times), verify] for verify in ("off", "periodic"))
            plain, checked = (float(subprocess.check_output(it, stderr=subprocess.DEVNULL)) for it in commands)
            added = Ratio("added", max(checked - plain, 0), at_most=_LIMIT_MB, unit=" MB")
            board.row(f"{name} x{times}, which takes {plain:.0f} MB", {}, [added])


def _checks_in(calls: int) -> int:
    """The schedule does not depend on the op, so a record is followed without one."""
    record, checks = health.Record(), 0
    while record.calls + record.credit < calls:
        record.credit = -1
        record.add_check(1, is_conclusive=True)
        checks += 1
    return checks


def _seconds(step: Callable[[], None], verify: str, repeats: int) -> float:
    previous = nd.configure(verify=verify)
    step()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    nd.configure(previous)
    return float(np.median(times))


def long_run(board: Scoreboard) -> None:
    board.section(f"The checks' share of {_LONG_RUN:.0f} s of training calls of one class")
    calls = {"rms_norm, one row": functools.partial(nd.rms_norm, _data(1, 2048), _data(2048))}
    for name, call in (calls | {name: make() for name, make in _calls(1).items()}).items():
        step = functools.partial(_step, call)
        plain, checked = _seconds(step, "off", 9), _seconds(step, "always", 3)
        checks = _checks_in(round(_LONG_RUN / plain))
        share = Ratio("share", 100 * checks * max(checked - plain, 0) / _LONG_RUN, at_most=1, unit="%")
        board.row(f"{name}: {checks} x {1e3 * (checked - plain):.1f} ms", {}, [share])
    nd.reset_stats()  # The user's op ran on `composed`.


def error_rates(board: Scoreboard) -> None:
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from support.error_rates import trial_calls, was_accused

    for title, factors in {"Sound kernels accused": [1.0], "Errors of 5% missed": [1.05, 0.95]}.items():
        board.section(f"{title}, in {_TRIAL_CALLS * len(factors):,} first calls")
        mistakes = sum(was_accused(call, it) == (it == 1) for it in factors for call in trial_calls(_TRIAL_CALLS))
        board.row("small random norms", {}, [Ratio("mistakes", mistakes, at_most=0, unit=" calls")])
    nd.reset_stats()


if __name__ == "__main__":
    print(_own_peak(sys.argv[1], int(sys.argv[2]), sys.argv[3]))
