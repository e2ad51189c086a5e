"""RMSNorm beside composed Paddle, torch, torch.compile, ONNX Runtime and a memcpy."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import onnx
import paddle
import torch

import normdispatch as nd
import peers
from timing import (
    COLUMNS,
    KIB,
    MEMCPY,
    MIB,
    OURS,
    PADDLE,
    Scoreboard,
    against_memcpy,
    against_paddle,
    median_microseconds,
    size_label,
    speed_up,
)

EPSILON = 1e-6
WIDTHS = (128, 4096)


def composed_paddle(x: paddle.Tensor, weight: paddle.Tensor, epsilon: float) -> paddle.Tensor:
    """As model code writes it, but with x * x, which is faster than the usual pow."""
    if x.dtype != paddle.float32:
        return composed_paddle(x.astype("float32"), weight.astype("float32"), epsilon).astype(x.dtype)
    return paddle.rsqrt((x * x).mean(-1, keepdim=True) + epsilon) * x * weight


def torch_rms_norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return torch.rms_norm(x, weight.shape, weight, EPSILON)


def _rows(size: int, width: int, dtype: str) -> int:
    return max(1, -(-size // (width * peers.ITEM_BYTES[dtype])))


def forward_times(size: int, width: int, dtype: str) -> dict[str, float]:
    arrays = peers.normal(_rows(size, width, dtype), width), peers.normal(width)
    x, weight = (peers.to_paddle(array, dtype) for array in arrays)
    torch_x, torch_weight = (peers.to_torch(array, dtype) for array in arrays)
    compiled, shape = peers.compiled(torch_rms_norm), (width,)
    contenders = {
        OURS: lambda: nd.rms_norm(x, weight, EPSILON),
        PADDLE: lambda: composed_paddle(x, weight, EPSILON),
        "torch": lambda: torch.rms_norm(torch_x, shape, torch_weight, EPSILON),
        "compile": lambda: compiled(torch_x, torch_weight),
    }
    if dtype != "bfloat16":  # which ONNX Runtime lacks on the CPU
        node = onnx.helper.make_node("RMSNormalization", ["x", "weight"], ["y"], epsilon=EPSILON)
        contenders["onnx"] = peers.onnx_runner(
            [node], {"x": arrays[0].astype(dtype), "weight": arrays[1].astype(dtype)}
        )
    with paddle.no_grad(), torch.no_grad():
        peers.check_agreement({name: run() for name, run in contenders.items()}, dtype)
        return median_microseconds({**contenders, MEMCPY: peers.warm_copy(arrays[0].size * peers.ITEM_BYTES[dtype])})


def _forward(board: Scoreboard, dtype: str, targets: dict[int, float]) -> None:
    board.section(f"rms_norm forward, {dtype}, {torch.get_num_threads()} thread(s)", COLUMNS)
    for size, target in targets.items():
        for width in WIDTHS:
            times = forward_times(size, width, dtype)
            ratios = [speed_up(times, target)]
            if size >= 16 * MIB:
                ratios.append(against_memcpy(times, 1.2))
            board.row(f"{size_label(size)}, width {width}", times, ratios)


def forward(board: Scoreboard) -> None:
    _forward(board, "float32", {64 * KIB: 1.2, MIB: 1.2, 16 * MIB: 1.2, 64 * MIB: 1.2})


def forward_half(board: Scoreboard) -> None:
    for dtype in ("bfloat16", "float16"):
        _forward(board, dtype, {MIB: 2.0, 64 * MIB: 2.0})


def training_times(size: int, width: int) -> dict[str, float]:
    arrays = peers.normal(_rows(size, width, "float32"), width), peers.normal(width)
    x, weight = (peers.to_paddle(array, "float32", trainable=True) for array in arrays)
    torch_x, torch_weight = (peers.to_torch(array, "float32", trainable=True) for array in arrays)
    grad, torch_grad = peers.to_paddle(arrays[0][::-1], "float32"), peers.to_torch(arrays[0][::-1].copy(), "float32")

    def in_paddle(function: Callable[..., Any]) -> Callable[[], Any]:
        return lambda: peers.paddle_gradients(function(x, weight, EPSILON), [x, weight], grad)[0]

    def in_torch(function: Callable[..., Any]) -> Callable[[], Any]:
        return lambda: torch.autograd.grad(function(torch_x, torch_weight), [torch_x, torch_weight], torch_grad)[0]

    contenders = {
        OURS: in_paddle(nd.rms_norm),
        PADDLE: in_paddle(composed_paddle),
        "torch": in_torch(torch_rms_norm),
        "compile": in_torch(peers.compiled(torch_rms_norm)),
    }
    peers.check_agreement({name: run() for name, run in contenders.items()}, "float32")
    return median_microseconds(contenders)


def training(board: Scoreboard) -> None:
    title = f"rms_norm forward and backward, float32, {torch.get_num_threads()} thread(s)"
    board.section(title, COLUMNS[:4])
    for size in (64 * KIB, MIB, 16 * MIB, 64 * MIB):
        for width in WIDTHS:
            times = training_times(size, width)
            ratio = speed_up(times, 2.0) if size >= 16 * MIB else against_paddle(times)
            board.row(f"{size_label(size)}, width {width}", times, [ratio])
