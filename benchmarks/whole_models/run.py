"""Whole models, enabled and patched, beside transformers on torch. The two need different environments.

Usage: run.py PYTHON_WITH_PADDLENLP PYTHON_WITH_TRANSFORMERS [WORK ...]
"""

from __future__ import annotations

import contextlib
import statistics
import subprocess
import sys
import time
from pathlib import Path

from timing import OURS, Scoreboard, speed_up

TARGETS = {
    "prefill": 1.15,
    "generate": 1.15,
    "generate_bfloat16": 1.5,
    "bert": 1.1,
    "bert_training": 1.1,
    "resnet": 1.1,
}
# These are the runs to warm up with, and the runs that count.
_RUNS = {"resnet": (10, 21), "bert_training": (2, 3)}
_SECONDS_TO_SETTLE = 0.25  # The other side's threads may still be spinning.


def _seconds(worker: subprocess.Popen[str], threads: int) -> float:
    assert worker.stdin
    assert worker.stdout
    print(threads, file=worker.stdin, flush=True)
    return next(float(line.split()[1]) for line in worker.stdout if line.startswith("seconds "))


def measure(board: Scoreboard, pythons: dict[str, str], work: str) -> None:
    scripts = {OURS: "on_paddle.py", "torch": "on_torch.py"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    warming, counted = _RUNS.get(work, (2, 5))
    with contextlib.ExitStack() as stack:
        commands = {side: [pythons[side], Path(__file__).with_name(it), work] for side, it in scripts.items()}
        workers = {side: stack.enter_context(subprocess.Popen(it, **pipes)) for side, it in commands.items()}
        for threads in 1, 2:
            times: dict[str, list[float]] = {side: [] for side in workers}
            for _ in range(warming + counted):
                for side, worker in workers.items():
                    time.sleep(_SECONDS_TO_SETTLE)
                    times[side].append(_seconds(worker, threads))
            medians = {side: 1e6 * statistics.median(it[warming:]) for side, it in times.items()}
            board.row(f"{work}, threads: {threads}", medians, [speed_up(medians, TARGETS[work])])
    if any(it.returncode for it in workers.values()):
        raise SystemExit(f"a side of {work} has failed")


def main() -> None:
    board = Scoreboard()
    board.section("whole models", [OURS, "torch"])
    for work in sys.argv[3:] or TARGETS:
        measure(board, {OURS: sys.argv[1], "torch": sys.argv[2]}, work)
    print(board.summary())


if __name__ == "__main__":
    main()
