"""What it costs to sync a batch norm between two gloo ranks on loopback."""

from __future__ import annotations

import functools
import json
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import paddle

import normdispatch as nd
import peers
from normdispatch.ops.batch_norm.reference import merge
from timing import OURS, Ratio, Scoreboard, median_microseconds

SHAPES = [(32, 64, 28, 28), (32, 512, 7, 7), (32, 2048, 7, 7)]
_STEPS = 100


def two_ranks(board: Scoreboard) -> None:
    sys.path.append(str(Path(__file__).parent.parent / "tests"))
    from support.ranks import run_ranks

    board.section("What two gloo ranks on loopback add to a batch norm's training step", ["local", "synced"])
    source = "import syncing; syncing.measure_this_rank()"
    results = run_ranks(source, 2, timeout=600, path=[Path(__file__).parent], NORMDISPATCH_NUM_THREADS="1")
    for label, times in json.loads(results[0].stdout.splitlines()[-1]).items():
        board.row(label, times, [Ratio("more", max(times["synced"] - times["local"], 0) / 1e3, unit=" ms")])


def merging(board: Scoreboard) -> None:
    """The host's share of a sync, which grows with the ranks."""
    board.section("Merging the statistics of 1,024 ranks")
    for channels in (512, 2048):
        parts = np.full(1024, 32), *np.abs(peers.normal(2, 1024, channels))
        times = median_microseconds({OURS: functools.partial(merge, *parts)})
        board.row(f"{channels} channels", {}, [Ratio("time", times[OURS] / 1e3, unit=" ms")])


def measure_this_rank() -> None:
    results = {}
    for shape in SHAPES:
        layers = {"local": nd.nn.BatchNorm(shape[1]), "synced": nd.nn.SyncBatchNorm(shape[1])}
        x, grad = paddle.randn(shape), paddle.randn(shape)
        x.stop_gradient = False
        seconds: dict[str, list[float]] = {name: [] for name in layers}
        # A fixed number of steps, since both ranks must make the same calls.
        for _ in range(_STEPS):
            for name, layer in layers.items():
                paddle.distributed.barrier()
                start = time.perf_counter()
                peers.paddle_gradients(layer(x), [x, layer.weight, layer.bias], grad)
                seconds[name].append(time.perf_counter() - start)
        results[str(list(shape))] = {name: statistics.median(times) * 1e6 for name, times in seconds.items()}
    print(json.dumps(results))
