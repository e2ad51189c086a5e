"""Paddle's products under `nd.enable`, as shares of this machine's measured peaks."""

from __future__ import annotations

import time
from collections.abc import Callable

import paddle

import normdispatch as nd
from peaks import peak_gflops, peak_gigabytes_read
from timing import Ratio, Scoreboard

_SHAPES = (512, 768, 3072), (512, 3072, 768), (512, 576, 1536), (2048, 1152, 4304)
# These are SmolLM2's and a 7B model's. There are enough of each to leave the caches.
_WEIGHTS, _WEIGHT_VALUES = ((576, 1536), (4096, 4096)), 1 << 27


def _least_seconds(work: Callable[[], object], runs: int) -> float:
    """The peaks are the best of their runs too."""
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def large_products(board: Scoreboard, threads: int) -> None:
    board.section(f"products, threads: {threads}, peak: {(peak := peak_gflops(threads)):.0f} GFLOPS")
    for rows, depth, columns in _SHAPES:
        x, weight, grad = (paddle.randn(it) for it in ([rows, depth], [depth, columns], [rows, columns]))
        operands = {"": (x, weight), ", x's gradient": (grad, weight, False, True), ", w's gradient": (x, grad, True)}
        for name, given in operands.items():
            seconds = _least_seconds(lambda given=given: paddle.matmul(*given), 10)
            share = 2 * rows * depth * columns / seconds / 1e9 / peak
            board.row(f"{rows} x {depth} x {columns}{name}", {}, [Ratio("of the peak", share, at_least=0.85)])


def decoding(board: Scoreboard, threads: int) -> None:
    board.section(f"one row, threads: {threads}, peak: {(peak := peak_gigabytes_read(threads)):.1f} GB/s")
    for depth, columns in _WEIGHTS:
        for dtype in "float32", "bfloat16":
            x, first = paddle.randn([1, depth]).astype(dtype), paddle.randn([depth, columns]).astype(dtype)
            weights = [first.clone() for _ in range(_WEIGHT_VALUES // (depth * columns))]
            seconds = _least_seconds(lambda x=x, weights=weights: [paddle.matmul(x, it) for it in weights], 10)
            share = len(weights) * depth * columns * first.element_size() / seconds / 1e9 / peak
            board.row(f"{depth} x {columns}, {dtype}", {}, [Ratio("of the peak", share, at_least=0.8)])


def main() -> None:
    board = Scoreboard()
    nd.enable()
    for threads in 1, 2:
        nd.configure(num_threads=threads, strict=True)
        large_products(board, threads), decoding(board, threads)
    print(board.summary())


if __name__ == "__main__":
    main()
