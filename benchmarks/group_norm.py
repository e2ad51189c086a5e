"""GroupNorm on a diffusion model's shape beside Paddle's, torch, torch.compile, ONNX Runtime and a memcpy."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import onnx
import paddle
import torch
from numpy.typing import NDArray

import normdispatch as nd
import peers
from timing import COLUMNS, MEMCPY, OURS, PADDLE, Scoreboard, median_microseconds, speed_up

SHAPE, GROUPS, EPSILON = (2, 320, 64, 64), 32, 1e-5
LAYOUTS = ("NCHW", "NHWC")


class _Problem:
    def __init__(self, layout: str, silu: bool, training: bool) -> None:
        self.label = f"{layout}{', SiLU' if silu else ''}"
        self.layout, self.silu, self.training = layout, silu, training
        x = peers.normal(*((SHAPE[0], *SHAPE[2:], SHAPE[1]) if layout == "NHWC" else SHAPE))
        weight, bias = peers.normal(2, SHAPE[1])
        self.arrays, self.grad = {"x": x, "weight": weight, "bias": bias}, x[::-1].copy()

    def ours(self, x: paddle.Tensor, weight: paddle.Tensor, bias: paddle.Tensor) -> paddle.Tensor:
        activation = "silu" if self.silu else None
        return nd.group_norm(x, GROUPS, weight, bias, EPSILON, data_format=self.layout, activation=activation)

    def paddles(self, x: paddle.Tensor, weight: paddle.Tensor, bias: paddle.Tensor) -> paddle.Tensor:
        y = paddle.nn.functional.group_norm(x, GROUPS, EPSILON, weight, bias, self.layout)
        return paddle.nn.functional.silu(y) if self.silu else y

    def torchs(self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        y = torch.nn.functional.group_norm(x, GROUPS, weight, bias, EPSILON)
        return torch.nn.functional.silu(y) if self.silu else y

    def for_torch(self, array: NDArray[Any]) -> torch.Tensor:
        """torch spells channels last as a permuted view."""
        tensor = peers.to_torch(array, "float32")
        return tensor.permute(0, 3, 1, 2) if self.layout == "NHWC" and array.ndim > 1 else tensor

    def in_paddle(self, function: Callable[..., Any]) -> Callable[[], Any]:
        inputs = [peers.to_paddle(array, "float32", self.training) for array in self.arrays.values()]
        grad = peers.to_paddle(self.grad, "float32")

        def run() -> Any:
            y = function(*inputs)
            return peers.paddle_gradients(y, inputs, grad)[0] if self.training else y

        return run

    def in_torch(self, function: Callable[..., Any]) -> Callable[[], Any]:
        inputs = [self.for_torch(array).requires_grad_(self.training) for array in self.arrays.values()]
        grad = self.for_torch(self.grad)

        def run() -> Any:
            y = function(*inputs)
            result = torch.autograd.grad(y, inputs, grad)[0] if self.training else y
            return result.permute(0, 2, 3, 1) if self.layout == "NHWC" else result

        return run

    def in_onnx(self) -> Callable[[], Any]:
        node, normalised = onnx.helper.make_node, "z" if self.silu else "y"
        norm = node("GroupNormalization", list(self.arrays), [normalised], epsilon=EPSILON, num_groups=GROUPS)
        silu = [node("Sigmoid", ["z"], ["s"]), node("Mul", ["z", "s"], ["y"])] if self.silu else []
        return peers.onnx_runner([norm, *silu], self.arrays)

    def times(self) -> dict[str, float]:
        contenders = {
            OURS: self.in_paddle(self.ours),
            PADDLE: self.in_paddle(self.paddles),
            "torch": self.in_torch(self.torchs),
            "compile": self.in_torch(peers.compiled(self.torchs)),
        }
        if not self.training and self.layout != "NHWC":  # which ONNX's op lacks
            contenders["onnx"] = self.in_onnx()
        peers.check_agreement({name: run() for name, run in contenders.items()}, "float32")
        copy = {} if self.training else {MEMCPY: peers.warm_copy(self.grad.nbytes)}
        return median_microseconds({**contenders, **copy})


def _score(board: Scoreboard, work: str, problems: list[_Problem], columns: tuple[str, ...]) -> None:
    board.section(f"group_norm {work}, {list(SHAPE)}, float32, {torch.get_num_threads()} thread(s)", columns)
    for problem in problems:
        times = problem.times()
        board.row(problem.label, times, [speed_up(times, 1.5)])


def forward(board: Scoreboard) -> None:
    problems = [_Problem(layout, silu, training=False) for layout in LAYOUTS for silu in (False, True)]
    _score(board, "forward", problems, COLUMNS)


def training(board: Scoreboard) -> None:
    problems = [_Problem(layout, silu=True, training=True) for layout in LAYOUTS]
    _score(board, "forward and backward", problems, COLUMNS[:4])
