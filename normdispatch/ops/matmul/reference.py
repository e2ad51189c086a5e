"""A matrix product in float64 NumPy. The guard compares some rows and columns of three of a call's matrices."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from normdispatch.dispatch.contract import Call
from normdispatch.dtypes import Array
from normdispatch.ops.estimates import Estimate, in_range, sum_estimate
from normdispatch.verify.sampling import (
    BLOCK_VALUES,
    Block,
    Reader,
    Readers,
    Sample,
    sample_positions,
    some_blocks,
    spans,
)

_SAMPLED_MATRICES = 3
_COLUMNS_PER_SAMPLE = 1024


def product(a: Array, b: Array) -> Estimate:
    return sum_estimate(*_sums(a, b))


def _sums(a: Array, b: Array) -> Array:
    return np.stack([a @ b, np.abs(a) @ np.abs(b), (a * a) @ (b * b)])


def sample_forward(call: Call, inputs: Readers, outputs: Readers) -> Iterator[Sample]:
    return _samples("the product", outputs["y"], inputs["a"], inputs["b"], False, call.options["transpose_b"])


def sample_backward(call: Call, grads: Readers, saved: Readers, gradients: Readers) -> Iterator[Sample]:
    grad, transpose_b = grads["y"], call.options["transpose_b"]
    if "a" in gradients:
        yield from _samples("the gradient of a", gradients["a"], grad, saved["b"], False, not transpose_b)
    if "b" in gradients:
        left, right = (grad, saved["a"]) if transpose_b else (saved["a"], grad)
        yield from _samples("the gradient of b", gradients["b"], left, right, True, False)


def _samples(
    name: str, result: Reader, left: Reader, right: Reader, transpose_left: bool, transpose_right: bool
) -> Iterator[Sample]:
    rows, inner = sample_positions(result.shape[-2]), left.shape[-2 if transpose_left else -1]
    for index in sample_positions(math.prod(result.shape[:2]), _SAMPLED_MATRICES):
        for columns in some_blocks(spans(result.shape[-1], _COLUMNS_PER_SAMPLE)):
            sums = np.zeros((3, len(rows), len(columns)))
            for terms in spans(inner, BLOCK_VALUES // max(len(rows), len(columns))):
                a = _part(left, index, terms, rows).T if transpose_left else _part(left, index, rows, terms)
                b = _part(right, index, columns, terms).T if transpose_right else _part(right, index, terms, columns)
                sums += _sums(in_range(a), in_range(b))
            yield Sample(name, _part(result, index, rows, columns), *sum_estimate(*sums), result.dtype)


def _part(tensor: Reader, index: int, rows: list[int] | range, columns: list[int] | range) -> Array:
    """Some rows and columns of one matrix. Whole rows are read where they are short, since that takes fewer reads."""
    height, width = tensor.shape[-2:]
    first = index * height
    if isinstance(rows, range) and width <= BLOCK_VALUES:
        groups = (
            range(first + rows[it.start], first + rows[it[-1]] + 1) for it in spans(len(rows), BLOCK_VALUES // width)
        )
        return np.concatenate([Block(group, range(width), width).of(tensor)[:, columns] for group in groups])
    runs = [columns] if isinstance(columns, range) else [range(column, column + 1) for column in columns]
    return np.concatenate([Block([first + row for row in rows], run, width).of(tensor) for run in runs], 1)
