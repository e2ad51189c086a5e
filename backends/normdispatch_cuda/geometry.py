"""Blocks and grids. The constants are those of rows.cuh."""

from __future__ import annotations

from .launch import Geometry, item_bytes

MOST_THREADS, WARP, KEPT = 512, 32, 4
USUAL_THREADS = 256


def ceiling(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(count: int) -> int:
    """Round `count` up to a power of two."""
    return 1 << (count - 1).bit_length()


def chunks_in(elements: int, dtype: str) -> int:
    return ceiling(elements * item_bytes(dtype), 16)


def over_rows(rows: int, items: int, per_thread: int = KEPT) -> Geometry:
    """The block depends on the width alone, so a row's result does not depend on how many rows there are."""
    threads = ceiling(items, per_thread)
    x = power_of_two(threads) if threads <= WARP else min(ceiling(threads, WARP) * WARP, MOST_THREADS)
    y = max(1, USUAL_THREADS // x)
    return Geometry(ceiling(rows, y), x, y)


def rows_per_part(rows: int, y: int, tiles: int, multiprocessors: int, most_per_thread: int) -> int:
    """Split the rows into enough parts to fill the GPU, in whole rounds of a thread's concurrent loads."""
    wanted = ceiling(8 * multiprocessors, tiles)
    return y * min(ceiling(rows, wanted * y * KEPT) * KEPT, most_per_thread)
