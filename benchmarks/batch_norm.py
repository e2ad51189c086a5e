"""Batch norm on ResNet's shapes beside Paddle, torch, torch.compile, ONNX Runtime and a memcpy."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx
import paddle
import torch
from numpy.typing import NDArray

import normdispatch as nd
import peers
from timing import (
    COLUMNS,
    MEMCPY,
    MIB,
    OURS,
    PADDLE,
    Scoreboard,
    against_memcpy,
    against_paddle,
    median_microseconds,
    speed_up,
)

SHAPES = [(32, 64, 112, 112), (32, 64, 56, 56), (32, 128, 28, 28), (32, 256, 14, 14), (32, 512, 7, 7), (8192, 1024)]


class Problem:
    def __init__(self, shape: tuple[int, ...], layout: str, training: bool) -> None:
        self.label, self.layout, self.training = f"{list(shape)} {layout}", layout, training
        channels = shape[1]
        self.x = peers.normal(*((shape[0], *shape[2:], channels) if layout == "NHWC" else shape))
        ones = np.ones(channels, np.float32)
        self.vectors = {"mean": 0 * ones, "variance": ones, "weight": peers.normal(channels), "bias": 0.5 * ones}

    def for_torch(self, array: NDArray[Any]) -> torch.Tensor:
        """torch spells channels last as a permuted view."""
        tensor = peers.to_torch(array, "float32")
        return tensor.permute(0, 3, 1, 2) if self.layout == "NHWC" else tensor

    def in_paddle(self, function: Callable[..., Any]) -> Callable[[], Any]:
        x, grad = peers.to_paddle(self.x, "float32", self.training), peers.to_paddle(self.x[::-1], "float32")
        vectors = [peers.to_paddle(a, "float32", self.training and i > 1) for i, a in enumerate(self.vectors.values())]

        def run() -> Any:
            y = function(x, *vectors, training=self.training, data_format=self.layout)
            return peers.paddle_gradients(y, [x, *vectors[2:]], grad)[0] if self.training else y

        return run

    def in_torch(self, function: Callable[..., Any]) -> Callable[[], Any]:
        x, grad = self.for_torch(self.x).requires_grad_(self.training), self.for_torch(self.x[::-1].copy())
        vectors = [peers.to_torch(a, "float32", self.training and i > 1) for i, a in enumerate(self.vectors.values())]

        def run() -> Any:
            y = function(x, *vectors, training=self.training)
            result = torch.autograd.grad(y, [x, *vectors[2:]], grad)[0] if self.training else y
            return result.permute(0, 2, 3, 1) if self.layout == "NHWC" else result

        return run

    def times(self) -> dict[str, float]:
        contenders = {
            OURS: self.in_paddle(nd.batch_norm),
            PADDLE: self.in_paddle(paddle.nn.functional.batch_norm),
            "torch": self.in_torch(torch.nn.functional.batch_norm),
            "compile": self.in_torch(peers.compiled(torch.nn.functional.batch_norm)),
        }
        if not self.training and self.layout != "NHWC":  # which ONNX's op lacks
            node = onnx.helper.make_node("BatchNormalization", ["x", "weight", "bias", "mean", "variance"], ["y"])
            contenders["onnx"] = peers.onnx_runner([node], {"x": self.x, **self.vectors})
        peers.check_agreement({name: run() for name, run in contenders.items()}, "float32")
        return median_microseconds(
            contenders if self.training else {**contenders, MEMCPY: peers.warm_copy(self.x.nbytes)}
        )


def _problems(training: bool) -> Iterator[Problem]:
    for shape in SHAPES:
        for layout in ("NCHW", "NHWC") if len(shape) > 2 else ("NC",):
            yield Problem(shape, layout, training)


def training(board: Scoreboard) -> None:
    board.section(f"batch_norm forward and backward, float32, {torch.get_num_threads()} thread(s)", COLUMNS[:4])
    for problem in _problems(training=True):
        times = problem.times()
        large = [speed_up(times, 2.0)] if problem.x.nbytes >= 16 * MIB else []
        board.row(problem.label, times, [*large, against_paddle(times)])


def evaluation(board: Scoreboard) -> None:
    board.section(f"batch_norm eval, float32, {torch.get_num_threads()} thread(s)", COLUMNS)
    for problem in _problems(training=False):
        if problem.x.nbytes >= 16 * MIB:
            times = problem.times()
            board.row(problem.label, times, [against_memcpy(times, 1.3)])
