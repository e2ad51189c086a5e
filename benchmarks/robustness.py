"""Speed when the other cores are taken, and memory over many calls of changing shapes."""

from __future__ import annotations

import functools
import os
import random
import subprocess
import sys

import paddle
import psutil

import normdispatch as nd
from timing import MIB, Ratio, Scoreboard, median_microseconds, size_label

_CALLS = 100_000
_CALLS_PER_TURN = 20


def busy_cores(board: Scoreboard) -> None:
    cores = os.cpu_count() or 1
    board.section(
        f"The time of all threads over that of one, with {cores - 1} of {cores} cores busy", ["threaded", "1 thread"]
    )
    spinners = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(cores - 1)]
    try:
        for size in (MIB, 16 * MIB, 64 * MIB):
            x, weight = paddle.randn([size // 4 // 4096, 4096]), paddle.ones([4096])
            contenders = {"threaded": cores, "1 thread": 1}
            turns = {name: functools.partial(_turn, threads, x, weight) for name, threads in contenders.items()}
            times = {name: time / _CALLS_PER_TURN for name, time in median_microseconds(turns).items()}
            board.row(size_label(size), times, [Ratio("time", times["threaded"] / times["1 thread"], at_most=1.3)])
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


def _turn(threads: int, x: paddle.Tensor, weight: paddle.Tensor) -> None:
    nd.configure(num_threads=threads)
    for _ in range(_CALLS_PER_TURN):
        nd.rms_norm(x, weight)


def memory(board: Scoreboard) -> None:
    board.section(f"Memory after {_CALLS:,} calls of changing shapes, over that after a fifth of them")
    for trainable in (False, True):
        shapes, resident = random.Random(0), []
        for call in range(1, _CALLS + 1):
            # Now and then an output large enough for the pool.
            rows, width = shapes.randint(1, 2000 if call % 100 == 0 else 40), shapes.randint(1, 500)
            x, weight = paddle.ones([rows, width]), paddle.ones([width])
            x.stop_gradient = weight.stop_gradient = not trainable
            y = nd.rms_norm(x, weight)
            if trainable and call % 10:  # the rest of the graphs are dropped unused
                y.backward()
            if call % (_CALLS // 5) == 0:
                resident.append(psutil.Process().memory_info().rss / MIB)
        label = f"{'backward' if trainable else 'forward'}: {resident[0]:.0f} to {resident[-1]:.0f} MiB"
        board.row(label, {}, [Ratio("memory", resident[-1] / resident[0], at_most=1.02)])
