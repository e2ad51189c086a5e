"""The calls that decoding and fine-tuning pay for most, each against a target of its own, on one thread."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

import batch_norm
import masked_mean
import masks
import normdispatch as nd
import peers
import rms_norm
from timing import (
    COLUMNS,
    KIB,
    MIB,
    OURS,
    PADDLE,
    Ratio,
    Scoreboard,
    against_memcpy,
    against_paddle,
    median_microseconds,
    speed_up,
)

Rows = Iterator[tuple[str, Mapping[str, float], list[Ratio]]]


def _over(times: Mapping[str, float], peer: str, at_least: float) -> Ratio:
    return Ratio(peer, times[peer] / times[OURS], at_least=at_least)


def _fixed_cost() -> Rows:
    """The tensors are so small that only the cost around the kernels is left. Paddle's column is a multiply."""
    x, weight = (peers.to_paddle(peers.normal(*shape), "float32", trainable=True) for shape in ((1, 8), (8,)))
    times = median_microseconds(
        {OURS: lambda: nd.rms_norm(x, weight, rms_norm.EPSILON).backward(), PADDLE: lambda: (x * weight).backward()}
    )
    yield "a training call's fixed cost", times, [Ratio("multiply", times[OURS] / times[PADDLE], at_most=3.2)]


def _small_training() -> Rows:
    times = rms_norm.training_times(64 * KIB, 4096)
    yield "rms_norm training 4 x 4096", times, [_over(times, "torch", 1.0)]


def _one_row() -> Rows:
    for width in (576, 4096):
        times = rms_norm.forward_times(0, width, "float32")
        yield f"rms_norm 1 x {width}", times, [speed_up(times, 1.2)]


def _one_query() -> Rows:
    times = masks.mask_times((1, 9, 1, 1024), is_causal=False, with_softmax=True)
    yield "masked_softmax 9 x 1 x 1024", times, [speed_up(times, 1.2)]


def _large_training() -> Rows:
    times = rms_norm.training_times(16 * MIB, 4096)
    yield "rms_norm training 1024 x 4096", times, [_over(times, "compile", 2.0)]


def _small_planes() -> Rows:
    times = batch_norm.Problem((32, 512, 7, 7), "NCHW", training=True).times()
    yield "batch_norm training 32x512x7x7", times, [against_paddle(times)]


def _bfloat16() -> Rows:
    times = rms_norm.forward_times(8 * MIB, 4096, "bfloat16")
    yield "rms_norm bfloat16 1024 x 4096", times, [_over(times, "compile", 2.0), against_memcpy(times, 2.0)]


def _column_mask() -> Rows:
    times = masked_mean.mean_times((4096, 1))
    yield "masked_mean 4096 x 4096", times, [against_paddle(times)]


ROWS: dict[str, Callable[[], Rows]] = {
    "fixed_cost": _fixed_cost,
    "small_training": _small_training,
    "one_row": _one_row,
    "one_query": _one_query,
    "large_training": _large_training,
    "small_planes": _small_planes,
    "bfloat16": _bfloat16,
    "column_mask": _column_mask,
}


def measure(board: Scoreboard, names: Sequence[str]) -> None:
    peers.use_threads(1)
    # Once glibc has freed a block this large it keeps the pages of smaller ones, which is the peers at their best.
    np.empty(31 * MIB, np.uint8)
    board.section("Headline calls, on one core", COLUMNS)
    for name in names:
        for row in ROWS[name]():
            board.row(*row)
