"""The small calls that decoding and fine-tuning make most, on one thread."""

from __future__ import annotations

import numpy as np

import batch_norm
import layer_norm
import masks
import normdispatch as nd
import peers
import rms_norm
from timing import COLUMNS, KIB, MIB, OURS, PADDLE, Ratio, Scoreboard, median_microseconds, speed_up


def measure(board: Scoreboard) -> None:
    peers.use_threads(1)
    # Once glibc has freed a block this large it keeps the pages of smaller ones, which is the peers at their best.
    np.empty(31 * MIB, np.uint8)
    board.section("Small calls, on one thread", COLUMNS)
    rows = {
        "RMSNorm, 1 x 576": lambda: rms_norm.forward_times(0, 576, "float32"),
        "RMSNorm, 1 x 4096": lambda: rms_norm.forward_times(0, 4096, "float32"),
        "RMSNorm with backward, 4 x 4096": lambda: rms_norm.training_times(64 * KIB, 4096),
        "LayerNorm, 1 x 768": lambda: layer_norm.forward_times(1, 768, "float32"),
        "Masked softmax, 9 x 128": lambda: masks.mask_times((1, 9, 1, 128), is_causal=False, with_softmax=True),
        "Masked softmax, 9 x 1024": lambda: masks.mask_times((1, 9, 1, 1024), is_causal=False, with_softmax=True),
        "Batch norm with backward, 32x512x7x7": batch_norm.Problem((32, 512, 7, 7), "NCHW", training=True).times,
        "Batch norm with backward, 32x256x14x14": batch_norm.Problem((32, 256, 14, 14), "NCHW", training=True).times,
    }
    for label, take_times in rows.items():
        times = take_times()
        board.row(label, times, [speed_up(times, 1.0)])

    # These tensors are so small that only the cost around the kernels is left. Paddle's column is a multiply.
    x, weight = (peers.to_paddle(peers.normal(*shape), "float32", trainable=True) for shape in ((1, 8), (8,)))
    times = median_microseconds(
        {OURS: lambda: nd.rms_norm(x, weight, rms_norm.EPSILON).backward(), PADDLE: lambda: (x * weight).backward()}
    )
    board.row("A training call's fixed cost", times, [Ratio("multiplies", times[OURS] / times[PADDLE], at_most=3.2)])
