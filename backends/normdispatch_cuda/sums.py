"""Summing a tensor down to a shape that broadcasts to it, in an order that never changes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from .catalogue import SUM_PARTS
from .geometry import MOST_THREADS, WARP, ceiling, power_of_two
from .launch import Geometry, Gpu, Launch, bind

_MOST_PER_THREAD = 64  # Float32 sums drift with their length.
WORKSPACE_ALIGNMENT = 256


def aligned(size: int) -> int:
    return ceiling(size, WORKSPACE_ALIGNMENT) * WORKSPACE_ALIGNMENT


class SumPlan:
    def __init__(self, gpu: Gpu, shape: Sequence[int], dtype: str, target: Sequence[int], target_dtype: str) -> None:
        stages = list(_stages(shape, target)) or [(1, 1, math.prod(shape))]
        self.workspace_bytes = 0
        self._launches: list[tuple[Launch, int]] = []  # Each has its result's offset in the workspace.
        for position, (outer, length, inner) in enumerate(stages, 1):
            is_last = position == len(stages)
            x, y, parts = _block(length, inner)
            tiles = ceiling(inner, x)
            dtypes = dtype, target_dtype if is_last else "float32"
            fields = length, inner, parts, y * _MOST_PER_THREAD, tiles
            launch = bind(gpu, SUM_PARTS, "float32", Geometry(outer * parts * tiles, x, y), dtypes, fields)
            self._launches.append((launch, self.workspace_bytes))
            self.workspace_bytes += 0 if is_last else aligned(4 * outer * parts * inner)
            dtype = "float32"

    def run(self, stream: int, source: int, target: int, workspace: int) -> None:
        for launch, offset in self._launches[:-1]:
            launch(stream, source, workspace + offset)
            source = workspace + offset
        self._launches[-1][0](stream, source, target)


def _block(length: int, inner: int) -> tuple[int, int, int]:
    """Return the block's x and y, and how many partial sums the launch leaves of the length."""
    x = min(power_of_two(inner), max(WARP, MOST_THREADS // power_of_two(length)))
    y = min(power_of_two(length), MOST_THREADS // x)
    return x, y, ceiling(length, y * _MOST_PER_THREAD)


def _stages(shape: Sequence[int], target: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """Return (outer, length, inner) for each launch."""
    axes = [(size, kept == 1) for size, kept in zip(shape, target, strict=True) if size > 1]
    outer, inner = 1, math.prod(shape)
    for is_summed, group in itertools.groupby(axes, key=lambda axis: axis[1]):
        length = math.prod(size for size, _ in group)
        inner //= length
        while is_summed and length > 1:
            yield outer, length, inner
            length = _block(length, inner)[2]
        outer *= length
