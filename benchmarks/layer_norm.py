"""LayerNorm beside Paddle's, torch, torch.compile, ONNX Runtime and a memcpy."""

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
    MEMCPY,
    MIB,
    OURS,
    PADDLE,
    Scoreboard,
    against_memcpy,
    median_microseconds,
    speed_up,
)

EPSILON = 1e-5
DTYPES = ("float32", "bfloat16")


def paddle_layer_norm(x: paddle.Tensor, weight: paddle.Tensor, bias: paddle.Tensor, epsilon: float) -> paddle.Tensor:
    """Paddle has no half-precision kernel on the CPU, so such a call goes through float32."""
    if x.dtype != paddle.float32:
        wide = (it.astype("float32") for it in (x, weight, bias))
        return paddle_layer_norm(*wide, epsilon=epsilon).astype(x.dtype)
    return paddle.nn.functional.layer_norm(x, weight.shape, weight, bias, epsilon)


def torch_layer_norm(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return torch.layer_norm(x, weight.shape, weight, bias, EPSILON)


def _arrays(rows: int, width: int) -> dict[str, Any]:
    weight, bias = peers.normal(2, width)
    return {"x": peers.normal(rows, width), "weight": weight, "bias": bias}


def forward_times(rows: int, width: int, dtype: str) -> dict[str, float]:
    arrays = _arrays(rows, width)
    x, weight, bias = (peers.to_paddle(array, dtype) for array in arrays.values())
    torch_x, torch_weight, torch_bias = (peers.to_torch(array, dtype) for array in arrays.values())
    compiled, shape = peers.compiled(torch_layer_norm), (width,)
    contenders = {
        OURS: lambda: nd.layer_norm(x, weight, bias, EPSILON),
        PADDLE: lambda: paddle_layer_norm(x, weight, bias, EPSILON),
        "torch": lambda: torch.layer_norm(torch_x, shape, torch_weight, torch_bias, EPSILON),
        "compile": lambda: compiled(torch_x, torch_weight, torch_bias),
    }
    if dtype == "float32":  # ONNX Runtime lacks bfloat16 on the CPU
        contenders[PADDLE] = lambda: paddle.nn.functional.layer_norm(x, shape, weight, bias, EPSILON)
        node = onnx.helper.make_node("LayerNormalization", list(arrays), ["y"], epsilon=EPSILON)
        contenders["onnx"] = peers.onnx_runner([node], arrays)
    with paddle.no_grad(), torch.no_grad():
        peers.check_agreement({name: run() for name, run in contenders.items()}, dtype)
        return median_microseconds({**contenders, MEMCPY: peers.warm_copy(rows * width * peers.ITEM_BYTES[dtype])})


def forward(board: Scoreboard) -> None:
    for dtype in DTYPES:
        board.section(f"layer_norm forward, {dtype}, {torch.get_num_threads()} thread(s)", COLUMNS)
        for rows, width in ((128, 768), (4096, 1024), (16384, 1024)):
            times = forward_times(rows, width, dtype)
            ratios = [speed_up(times, 1.5)]
            if rows * width * peers.ITEM_BYTES[dtype] >= 16 * MIB:
                ratios.append(against_memcpy(times, 1.3))
            board.row(f"{rows} x {width}", times, ratios)


def _training_times(rows: int, width: int, dtype: str) -> dict[str, float]:
    arrays = _arrays(rows, width)
    inputs = [peers.to_paddle(array, dtype, trainable=True) for array in arrays.values()]
    torch_inputs = [peers.to_torch(array, dtype, trainable=True) for array in arrays.values()]
    grad, torch_grad = peers.to_paddle(arrays["x"][::-1], dtype), peers.to_torch(arrays["x"][::-1].copy(), dtype)

    def in_paddle(function: Callable[..., Any]) -> Callable[[], Any]:
        return lambda: peers.paddle_gradients(function(*inputs, EPSILON), inputs, grad)[0]

    def in_torch(function: Callable[..., Any]) -> Callable[[], Any]:
        return lambda: torch.autograd.grad(function(*torch_inputs), torch_inputs, torch_grad)[0]

    contenders = {
        OURS: in_paddle(nd.layer_norm),
        PADDLE: in_paddle(paddle_layer_norm),
        "torch": in_torch(torch_layer_norm),
        "compile": in_torch(peers.compiled(torch_layer_norm)),
    }
    peers.check_agreement({name: run() for name, run in contenders.items()}, dtype)
    return median_microseconds(contenders)


def training(board: Scoreboard) -> None:
    board.section(f"layer_norm forward and backward, {torch.get_num_threads()} thread(s)", COLUMNS[:4])
    for dtype in DTYPES:
        times = _training_times(4096, 1024, dtype)
        board.row(f"4096 x 1024, {dtype}", times, [speed_up(times, 1.5)])
