"""What `nd.enable` costs on a sound device: for a trusted call, for a whole model, and for a check of a large call."""

from __future__ import annotations

import functools
import logging
import os
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import paddle

import normdispatch as nd
from models import zoo
from support.devices import device_environment
from table.mirror import mirror
from timing import Ratio, Scoreboard, megabytes

_DEVICE = "acme"
_HIDDEN, _INNER, _TOKENS = 4096, 11008, 256  # These are Llama 7B's.
_MODEL_SIZES = zoo.Sizes(width=256, heads=4, layers=4, vocabulary=1024, batch=2, length=64, image=64)


def _seconds(function: Callable[[], object], calls: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        function()
    return (time.perf_counter() - start) / calls


def _stock_and_enabled(function: Callable[[], object], calls: int, rounds: int) -> dict[str, float]:
    """The two take turns, so that a slow spell of the machine hits both alike."""
    times: dict[str, list[float]] = {"stock": [], "enabled": []}
    for _ in range(rounds):
        times["stock"].append(_seconds(function, calls))
        with nd.enable():
            times["enabled"].append(_seconds(function, calls))
    return {name: 1e6 * statistics.median(it[rounds // 3 :]) for name, it in times.items()}


def trusted_calls(board: Scoreboard) -> None:
    """The CPU's own bfloat16 kernels are guarded as a device's are, and are quick enough to show a microsecond."""
    board.section("The time that a trusted call takes more", ["stock", "enabled"])
    x = paddle.ones([4, 8], "bfloat16").cpu()
    calls = {
        "log": lambda: paddle.log(x),
        "multiply": lambda: x * x,
        "scale": lambda: paddle.scale(x, 2.0, 1.0),
        "concat of three": lambda: paddle.concat([x, x, x], 1),
    }
    paddle.set_device("cpu")
    for name, call in calls.items():
        times = _stock_and_enabled(call, 500, 90)
        board.row(name, times, [Ratio("more", max(times["enabled"] - times["stock"], 0), at_most=1, unit=" µs")])
    paddle.set_device(_DEVICE)


def models(board: Scoreboard) -> None:
    board.section("A warm model's forward and backward, over stock's time", ["stock", "enabled"])
    for name in "BERT", "Llama", "ResNet-18":
        model = zoo.build(name, _MODEL_SIZES)
        step = functools.partial(lambda name, it: zoo.ZOO[name].run(it, _MODEL_SIZES).sum().backward(), name, model)
        times = _stock_and_enabled(step, 1, 120)
        board.row(name, times, [Ratio("time", times["enabled"] / times["stock"], at_most=1.03)])


def _cost(function: Callable[[], object], verify: str) -> tuple[float, float]:
    nd.configure(verify=verify)
    before = megabytes("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    return _seconds(function), megabytes("VmHWM") - before


def large_checks(board: Scoreboard) -> None:
    board.section("What one check adds to a call of a 7B model")
    x, weight = paddle.randn([1, _TOKENS, _HIDDEN]), paddle.randn([_HIDDEN, _INNER])
    inner, scores = paddle.randn([1, 2048, _INNER]), paddle.randn([1, 32, 1024, 1024])
    cache = paddle.randn([1, 2000, 32, 128])
    calls = {
        "a projection": lambda: x @ weight,
        "its gradients": lambda: paddle._C_ops.matmul_grad(x, weight, inner[:, :_TOKENS], False, False),
        "silu": lambda: paddle.nn.functional.silu(inner),
        "softmax": lambda: paddle.nn.functional.softmax(scores),
        "the largest whole check": lambda: paddle.concat([cache, cache[:, :1]], 1),
    }
    with nd.enable():
        for name, call in calls.items():
            call()
            plain, checked = (min(_cost(call, verify) for _ in range(3)) for verify in ("off", "always"))
            seconds, added = (max(a - b, 0) for a, b in zip(checked, plain, strict=True))
            ratios = [Ratio("time", seconds, at_most=1, unit=" s"), Ratio("memory", added, at_most=400, unit=" MB")]
            board.row(name, {}, ratios)


def main() -> None:
    if not os.environ.get("CUSTOM_DEVICE_ROOT"):
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | device_environment(_DEVICE))
    logging.disable(logging.INFO)
    warnings.simplefilter("error", nd.DispatchWarning)
    mirror(_DEVICE, has_halves=False)
    nd.configure(disable="cpu")  # This measures the guard, and not the kernels that take the place of Paddle's.
    board = Scoreboard()
    for measure in trusted_calls, models, large_checks:
        if measure.__name__ in sys.argv[1:] or not sys.argv[1:]:
            measure(board)
    print(board.summary())
    if others := {backend for _, backend in nd.stats().calls} & {"device.unchecked"}:
        raise SystemExit(f"some calls ran as {others}, so these are not the figures of checks")


if __name__ == "__main__":
    main()
