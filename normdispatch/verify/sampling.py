"""Reading parts of a call's tensors for the guard, in bounded memory whatever their shape. It needs no Paddle."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from normdispatch.dtypes import Array, widen

Item = TypeVar("Item")

# A reference makes a dozen float64 arrays of this many values, which then fit in a processor's cache.
BLOCK_VALUES = 1 << 16

_SAMPLED_ROWS = 6
_LEAST_VALUES = 128  # More rows are taken where they are narrow.
_SAMPLED_BLOCKS = 3
_SAMPLED_PLACES = 32


class Sample(NamedTuple):
    name: str
    actual: Array
    expected: Array  # It is not finite wherever there is no verdict to give.
    scale: Array  # This is the summed size of the terms behind each expected value, or 0 if it must be exact.
    dtype: str


class Reader(NamedTuple):
    """A contiguous tensor, as a sampler sees it."""

    shape: tuple[int, ...]
    dtype: str
    stored: Callable[[int, int], Array]  # It gives a flat range, with bfloat16 as its bits.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def read(self, start: int = 0, stop: int | None = None) -> Array:
        return widen(self.stored(start, self.size if stop is None else stop))


Readers = Mapping[str, Reader]


class Block(NamedTuple):
    """Some rows and a range of columns, of tensors that are seen as [rows, width]."""

    rows: Sequence[int]
    columns: range
    width: int

    def of(self, tensor: Reader) -> Array:
        rows, columns, width = self
        if len(columns) == width and list(rows) == list(range(rows[0], rows[0] + len(rows))):
            return tensor.read(rows[0] * width, (rows[-1] + 1) * width).reshape(-1, width)
        return np.stack([tensor.read(row * width + columns.start, row * width + columns.stop) for row in rows])

    def of_vector(self, tensor: Reader) -> Array:
        """Its part of a tensor that has a value for each column."""
        return tensor.read(self.columns.start, self.columns.stop)

    def of_broadcast(self, source: Reader, shape: Sequence[int], source_shape: Sequence[int] | None = None) -> Array:
        """Its part of a tensor that broadcasts to `shape`. A last axis of 1 stays 1."""
        source_shape = source_shape or source.shape
        distinct, positions = np.unique(source_rows(self.rows, shape, source_shape), return_inverse=True)
        columns = self.columns if source_shape[-1] == self.width else range(1)
        values: Array = Block(distinct.tolist(), columns, source_shape[-1]).of(source)[positions]
        return values


def source_rows(rows: Sequence[int] | Array, shape: Sequence[int], source_shape: Sequence[int]) -> Array:
    """For some rows of `shape`, the rows of `source_shape` that broadcast to them."""
    index = np.unravel_index(rows, (1, *shape[:-1]))
    return np.asarray(np.ravel_multi_index(index, (1, *source_shape[:-1]), mode="clip"))


def sample_positions(count: int, most: int = _SAMPLED_ROWS) -> list[int]:
    """The first, the last, and some between them, off any round number that a kernel's tiles would share."""
    if count <= most:
        return list(range(count))
    golden_ratio = 0.6180339887
    return sorted({0, count - 1, *(int(count * (step * golden_ratio % 1)) for step in range(1, most - 1))})


def some_along(tensor: Reader, axis: int) -> Reader:
    """The tensor at a few places along one axis, which depend only on its length."""
    axis %= len(tensor.shape)
    length, inner = tensor.shape[axis], math.prod(tensor.shape[axis + 1 :])
    places, row = sample_positions(length, _SAMPLED_PLACES), length * inner
    if row > BLOCK_VALUES:
        starts = (start + it * inner for start in range(0, tensor.size, row) for it in places)
        parts = [tensor.stored(it, it + inner) for it in starts]
    else:
        blocks = (tensor.stored(it.start, it.stop) for it in spans(tensor.size, BLOCK_VALUES // row * row))
        parts = [it.reshape(-1, length, inner)[:, places].ravel() for it in blocks]
    stored, shape = np.concatenate(parts), (*tensor.shape[:axis], len(places), *tensor.shape[axis + 1 :])
    return Reader(shape, tensor.dtype, lambda start, stop: stored[start:stop])


def spans(count: int, step: int = BLOCK_VALUES) -> list[range]:
    return [range(start, min(start + step, count)) for start in range(0, count, step)]


def blocks_across(rows: Sequence[int], width: int) -> list[Block]:
    """Blocks that together hold these rows whole. For ordinary widths there is one."""
    return [Block(rows, columns, width) for columns in spans(width, max(1, BLOCK_VALUES // len(rows)))]


def sampled_rows(count: int, width: int) -> list[Block]:
    return blocks_across(sample_positions(count, max(_SAMPLED_ROWS, _LEAST_VALUES // width)), width)


def all_rows(count: int, width: int) -> Iterator[list[Block]]:
    """Each group of rows in turn, as the blocks that hold it."""
    return (blocks_across(rows, width) for rows in spans(count, max(1, BLOCK_VALUES // width)))


def some_blocks(blocks: Sequence[Item]) -> list[Item]:
    return [blocks[index] for index in sample_positions(len(blocks), _SAMPLED_BLOCKS)]
