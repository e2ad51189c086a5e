"""Run the benchmarks and hold each ratio against its target. Use an otherwise idle machine."""

from __future__ import annotations

import argparse
import os
import platform

import onnxruntime
import paddle
import torch

import normdispatch as nd
import peers
import rms_norm
import robustness
from timing import Scoreboard

PER_THREAD_COUNT = {
    "rms_norm": rms_norm.forward,
    "rms_norm_half": rms_norm.forward_half,
    "rms_norm_training": rms_norm.training,
}
ONCE = {"busy_cores": robustness.busy_cores, "memory": robustness.memory}


def main() -> None:
    names = [*PER_THREAD_COUNT, *ONCE]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--threads", nargs="+", type=int, default=sorted({1, os.cpu_count() or 1}))
    arguments = parser.parse_args()

    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    print(f"Paddle {paddle.__version__}, torch {torch.__version__}, ONNX Runtime {onnxruntime.__version__}")
    board = Scoreboard()
    for name in arguments.only:
        if name in ONCE:
            ONCE[name](board)
            continue
        for threads in arguments.threads:
            peers.use_threads(threads)
            PER_THREAD_COUNT[name](board)
    print(board.summary())
    if others := {backend for _, backend in (*nd.stats().calls, *nd.stats().backward_calls)} - {"cpu"}:
        raise SystemExit(f"some calls ran on {', '.join(others)}, so these are not the cpu backend's figures")


if __name__ == "__main__":
    main()
