"""Whether time and memory grow in step with the input, up to ten times the usual size."""

from __future__ import annotations

import functools
from collections.abc import Callable

import paddle
import psutil

import normdispatch as nd
import normdispatch_cpu
import peers
from timing import MIB, Ratio, Scoreboard, median_microseconds

_WIDTH, _ROWS = 4096, 2048  # 32 MiB, which is past the cache already
_FACTORS = {"usual": 1, "ten times": 10}


def _ops() -> dict[str, Callable[[paddle.Tensor], paddle.Tensor]]:
    weight, bias, mask = paddle.ones([_WIDTH]), paddle.zeros([_WIDTH]), paddle.zeros([1, _WIDTH])
    running = paddle.zeros([_WIDTH]), paddle.ones([_WIDTH])
    weight.stop_gradient = bias.stop_gradient = False
    return {
        "rms_norm": lambda x: nd.rms_norm(x, weight),
        "mask_add": lambda x: nd.mask_add(x, mask),
        "masked_softmax": lambda x: nd.masked_softmax(x, mask),
        "batch_norm": lambda x: nd.batch_norm(x, *running, weight, bias, training=True),
    }


def _step(op: Callable[[paddle.Tensor], paddle.Tensor], x: paddle.Tensor, grad: paddle.Tensor | None) -> object:
    with paddle.set_grad_enabled(grad is not None):
        y = op(x)
        return y if grad is None else (y, peers.paddle_gradients(y, [x], grad))


def _held_bytes(step: Callable[[], object]) -> int:
    """What a step adds to the process, its scratch memory in the pool included."""
    normdispatch_cpu.empty_pool()
    before = psutil.Process().memory_info().rss
    results = step()
    after = psutil.Process().memory_info().rss
    del results
    return int(after - before)


def ten_times(board: Scoreboard) -> None:
    board.section(f"Each op's growth from {_ROWS * _WIDTH * 4 // MIB} MiB to ten times that", list(_FACTORS))
    block = peers.normal(_ROWS, _WIDTH)
    inputs = {name: peers.to_paddle(block.repeat(factor, 0), "float32", True) for name, factor in _FACTORS.items()}
    grads = {name: peers.to_paddle(block[::-1].repeat(factor, 0), "float32") for name, factor in _FACTORS.items()}
    previous = normdispatch_cpu.settings().pool_mb
    normdispatch_cpu.configure(pool_mb=10 * previous)  # past its cap, each call pays for fresh pages
    for name, op in _ops().items():
        for label in ("forward", "training"):
            steps = {
                size: functools.partial(_step, op, x, grads[size] if label == "training" else None)
                for size, x in inputs.items()
            }
            times = median_microseconds(steps)
            held = {size: _held_bytes(step) for size, step in steps.items()}
            growth = {"time": times, "memory": held}
            ratios = [Ratio(what, it["ten times"] / it["usual"], at_most=13) for what, it in growth.items()]
            board.row(f"{name} {label}", times, ratios)
    normdispatch_cpu.configure(pool_mb=previous)
    normdispatch_cpu.empty_pool()
