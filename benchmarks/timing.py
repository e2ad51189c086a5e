"""Timing contenders side by side, and printing the results against their targets."""

from __future__ import annotations

import gc
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

KIB, MIB = 1 << 10, 1 << 20
OURS, MEMCPY, PADDLE = "ours", "memcpy", "paddle"

COLUMNS = (OURS, PADDLE, "torch", "compile", "onnx", MEMCPY)

Contenders = Mapping[str, Callable[[], object]]

_ROUNDS = 31
_FEWEST_ROUNDS = 3
_SECONDS_PER_TURN = 0.003
_SECONDS_PER_CONTENDER = 0.6
_SECONDS_TO_SETTLE = 0.008  # the previous contender's threads may still be spinning


def median_microseconds(contenders: Contenders) -> dict[str, float]:
    """Contenders take turns, so that a slow spell of the machine hits them all alike."""
    calls, rounds = {}, {}
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for name, function in contenders.items():
        function()  # compiles, verifies, and faults memory in
        # One of our first calls may be a check, which would pass for a call that is too slow to repeat.
        once = min(_seconds_per_call(function, 1) for _ in range(8 if name == OURS else 1))
        if once < 4 * _SECONDS_PER_TURN:  # The guard checks several of the first calls, which would shorten the turns.
            once = min(_seconds_per_call(function, 20) for _ in range(5))
        calls[name] = max(1, round(_SECONDS_PER_TURN / once))
        rounds[name] = max(_FEWEST_ROUNDS, min(_ROUNDS, int(_SECONDS_PER_CONTENDER / (2 * once))))
        if once > _SECONDS_PER_CONTENDER / 2:  # too slow to decide any target, or to repeat
            rounds[name], times[name] = 0, [once]
    for turn in range(_ROUNDS):
        for name, function in contenders.items():
            if turn < rounds[name]:
                time.sleep(_SECONDS_TO_SETTLE)
                _seconds_per_call(function, calls[name])
                times[name].append(_seconds_per_call(function, calls[name]))
    return {name: statistics.median(samples) * 1e6 for name, samples in times.items()}


def _seconds_per_call(function: Callable[[], object], calls: int) -> float:
    gc.disable()
    try:
        start = time.perf_counter()
        for _ in range(calls):
            function()
        return (time.perf_counter() - start) / calls
    finally:
        gc.enable()


def megabytes(field: str) -> float:
    """Return this process's VmRSS, or its peak VmHWM."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:")) * 1024 / 1e6


class Ratio(NamedTuple):
    """A figure beside its target. With a unit it is a cost, such as a time or a size."""

    label: str
    value: float
    at_least: float | None = None
    at_most: float | None = None
    unit: str = "x"

    @property
    def has_target(self) -> bool:
        return (self.at_least, self.at_most) != (None, None)

    @property
    def missed(self) -> bool:
        highest = math.inf if self.at_most is None else self.at_most
        return self.has_target and not (self.at_least or 0) <= self.value <= highest

    def __str__(self) -> str:
        figure = f"{self.label} {self.value:.2f}{self.unit}"
        if not self.missed:
            return figure
        return f"{figure} MISSES " + (f">= {self.at_least:g}" if self.at_least else f"<= {self.at_most:g}")


def speed_up(times: Mapping[str, float], at_least: float) -> Ratio:
    fastest = min(time for name, time in times.items() if name not in (OURS, MEMCPY))
    return Ratio("peer", fastest / times[OURS], at_least=at_least)


def against_memcpy(times: Mapping[str, float], at_most: float) -> Ratio:
    return Ratio(MEMCPY, times[OURS] / times[MEMCPY], at_most=at_most)


def against_paddle(times: Mapping[str, float]) -> Ratio:
    return Ratio(PADDLE, times[PADDLE] / times[OURS], at_least=1.0)


def size_label(size: int) -> str:
    return f"{size // MIB} MiB" if size >= MIB else f"{size // KIB} KiB"


class Scoreboard:
    """Prints rows of microseconds and ratios as they come, and counts the targets met."""

    def __init__(self) -> None:
        self.targets = 0
        self.misses: list[str] = []
        self._title = ""
        self._columns: Sequence[str] = ()

    def section(self, title: str, columns: Sequence[str] = ()) -> None:
        self._title, self._columns = title, columns
        print(f"\n{title}")
        if columns:
            print(f"{'microseconds':<40}" + "".join(f"{name:>11}" for name in columns))

    def row(self, label: str, times: Mapping[str, float], ratios: Sequence[Ratio]) -> None:
        cells = "".join(
            f"{times[name]:>11,.{int(times[name] < 1000)}f}" if name in times else f"{'-':>11}"
            for name in self._columns
        )
        print(f"{label:<40}{cells}  {', '.join(map(str, ratios))}", flush=True)
        self.targets += sum(ratio.has_target for ratio in ratios)
        self.misses += [f"{self._title}: {label}: {ratio}" for ratio in ratios if ratio.missed]

    def summary(self) -> str:
        return "\n".join([f"\n{self.targets - len(self.misses)} of {self.targets} targets met", *self.misses])
