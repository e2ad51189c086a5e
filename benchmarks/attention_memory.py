"""The memory that causal attention takes with its backward, and how that grows with the length."""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path

import numpy as np
import paddle

import normdispatch as nd
from timing import Ratio, Scoreboard, megabytes

_TOKENS, _HEADS, _DIM = 4096, 8, 64
_LIMIT_MB = 150


def _train(tokens: int) -> None:
    random, shape = np.random.default_rng(0), (1, tokens, _HEADS, _DIM)
    inputs = [paddle.to_tensor(random.standard_normal(shape, np.float32), stop_gradient=False) for _ in range(3)]
    grad = paddle.to_tensor(random.standard_normal(shape, np.float32))
    with nd.use_backends("cpu"):
        paddle.grad(nd.attention(*inputs, causal=True), inputs, grad)


def _own_peak_megabytes(tokens: int) -> float:
    """This counts the inputs, the results, the scratch memory and the guard's check of a first call."""
    _train(8)  # The first call of any size loads libraries.
    before = megabytes("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    _train(tokens)
    return megabytes("VmHWM") - before


def _peak_megabytes(tokens: int) -> float:
    """A new process has no freed memory that the call could reuse unseen."""
    return float(subprocess.run([sys.executable, __file__, str(tokens)], stdout=subprocess.PIPE, check=True).stdout)


def memory(board: Scoreboard) -> None:
    board.section(f"Causal attention with backward on {_TOKENS:,} tokens and {_HEADS} heads of {_DIM}, with its inputs")
    usual, long = _peak_megabytes(_TOKENS), _peak_megabytes(10 * _TOKENS)
    board.row(f"{_TOKENS:,} tokens", {}, [Ratio("peak memory", usual, at_most=_LIMIT_MB, unit=" MB")])
    board.row(f"{10 * _TOKENS:,} tokens", {}, [Ratio("at ten times the tokens", long / usual, at_most=13)])


if __name__ == "__main__":
    print(_own_peak_megabytes(int(sys.argv[1])))
