"""Run the benchmarks and hold each ratio against its target. Use an otherwise idle machine."""

from __future__ import annotations

import argparse
import os
import platform

import onnxruntime
import paddle
import torch

import attention
import attention_memory
import batch_norm
import group_norm
import guard
import layer_norm
import masked_mean
import masks
import normdispatch as nd
import peers
import rms_norm
import robustness
import scaling
import small_calls
import syncing
from timing import Scoreboard

PER_THREAD_COUNT = {
    "rms_norm": rms_norm.forward,
    "rms_norm_half": rms_norm.forward_half,
    "rms_norm_training": rms_norm.training,
    "layer_norm": layer_norm.forward,
    "layer_norm_training": layer_norm.training,
    "group_norm": group_norm.forward,
    "group_norm_training": group_norm.training,
    "masked_softmax": masks.softmax,
    "mask_add": masks.add,
    "masked_mean": masked_mean.forward,
    "batch_norm_training": batch_norm.training,
    "batch_norm_eval": batch_norm.evaluation,
    "attention": attention.prefill,
    "attention_decoding": attention.decoding,
}
# Memory comes first: what other benchmarks leave in the heap would hide a leak.
ONCE = {
    "memory": robustness.memory,
    "attention_memory": attention_memory.memory,
    "guard_memory": guard.memory,
    "guard_time": guard.long_run,
    "guard_verdicts": guard.error_rates,
    "busy_cores": robustness.busy_cores,
    "scaling": scaling.ten_times,
    "sync": syncing.two_ranks,
    "merge": syncing.merging,
    "small_calls": small_calls.measure,
}


def main() -> None:
    names = [*ONCE, *PER_THREAD_COUNT]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=list(PER_THREAD_COUNT))
    parser.add_argument("--threads", nargs="+", type=int, default=sorted({1, os.cpu_count() or 1}))
    arguments = parser.parse_args()

    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    print(f"Paddle {paddle.__version__}, torch {torch.__version__}, ONNX Runtime {onnxruntime.__version__}")
    board = Scoreboard()
    for name in arguments.only:
        if name in ONCE:
            ONCE[name](board)
        else:
            for threads in arguments.threads:
                peers.use_threads(threads)
                PER_THREAD_COUNT[name](board)
    print(board.summary())
    served = [*nd.stats().calls, *nd.stats().backward_calls]
    if others := {backend for _, backend in served} - {"cpu"}:
        raise SystemExit(f"some calls ran on {', '.join(others)}, so these are not the cpu backend's figures")


if __name__ == "__main__":
    main()
