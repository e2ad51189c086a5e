"""The mask ops beside Paddle, torch, torch.compile, ONNX Runtime and a memcpy."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
import paddle
import torch
from numpy.typing import NDArray

import normdispatch as nd
import peers
from timing import COLUMNS, MEMCPY, OURS, PADDLE, Scoreboard, against_memcpy, median_microseconds, speed_up

Shape = tuple[int, int, int, int]


def _mask(shape: Shape, is_causal: bool) -> NDArray[np.float32]:
    """Random values, which leave nothing to skip, or PaddleNLP's causal mask."""
    batch, _, queries, keys = shape
    if not is_causal:
        return peers.normal(batch, 1, queries, keys)
    return np.triu(np.full((batch, 1, queries, keys), np.finfo(np.float32).min, np.float32), keys - queries + 1)


def _torch_softmax(scores: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return torch.softmax(scores + mask, -1)


def mask_times(shape: Shape, is_causal: bool, with_softmax: bool) -> dict[str, float]:
    feed = {"scores": peers.normal(*shape), "mask": _mask(shape, is_causal)}
    scores, mask = (peers.to_paddle(array, "float32") for array in feed.values())
    torch_scores, torch_mask = (peers.to_torch(array, "float32") for array in feed.values())
    ours: Any = nd.masked_softmax if with_softmax else nd.mask_add
    # The fused op is Paddle's fastest form.
    in_paddle = paddle.incubate.softmax_mask_fuse if with_softmax else paddle.add
    in_torch = _torch_softmax if with_softmax else torch.add
    compiled = peers.compiled(in_torch)
    nodes = [onnx.helper.make_node("Add", list(feed), ["sum" if with_softmax else "y"])]
    nodes += [onnx.helper.make_node("Softmax", ["sum"], ["y"])] * with_softmax
    contenders = {
        OURS: lambda: ours(scores, mask),
        PADDLE: lambda: in_paddle(scores, mask),
        "torch": lambda: in_torch(torch_scores, torch_mask),
        "compile": lambda: compiled(torch_scores, torch_mask),
        "onnx": peers.onnx_runner(nodes, feed),
    }
    with paddle.no_grad(), torch.no_grad():
        peers.check_agreement({name: run() for name, run in contenders.items()}, "float32")
        return median_microseconds({**contenders, MEMCPY: peers.warm_copy(feed["scores"].nbytes)})


def softmax(board: Scoreboard) -> None:
    board.section(f"masked_softmax, float32, {torch.get_num_threads()} thread(s)", COLUMNS)
    rows = [((1, 9, 1024, 1024), is_causal, 1.5) for is_causal in (False, True)]
    for shape, is_causal, target in [*rows, ((1, 9, 1, 4096), False, 1.0)]:
        times = mask_times(shape, is_causal, with_softmax=True)
        board.row(f"{list(shape)}{', causal' * is_causal}", times, [speed_up(times, target)])


def add(board: Scoreboard) -> None:
    board.section(f"mask_add, float32, {torch.get_num_threads()} thread(s)", COLUMNS)
    for shape in ((1, 16, 512, 512), (1, 9, 1024, 1024), (2, 8, 1024, 1024)):
        times = mask_times(shape, False, with_softmax=False)
        board.row(str(list(shape)), times, [against_memcpy(times, 1.3)])
