"""The parts of a real product that the guard compares with the reference: some rows of three of the matrices."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
from paddle import Tensor

from normdispatch.dispatch.contract import Call
from normdispatch.dispatch.dtypes import Array
from normdispatch.dispatch.guard import Sample, sample_positions
from normdispatch.dispatch.op import Tensors
from normdispatch.dispatch.paddle_private import tensor_dtype
from normdispatch.dispatch.tensors import pick_rows, read_rows, row_blocks
from normdispatch.ops.estimates import in_range
from normdispatch.ops.matmul import reference

_SAMPLED_MATRICES = 3


def sample_forward(call: Call, inputs: Tensors, outputs: Tensors) -> Iterator[Sample]:
    yield _sample("the product", outputs["y"], inputs["a"], inputs["b"], False, call.options["transpose_b"])


def sample_backward(call: Call, grads: Tensors, saved: Tensors, gradients: Tensors) -> Iterator[Sample]:
    grad, transpose_b = grads["y"], call.options["transpose_b"]
    if "a" in gradients:
        yield _sample("the gradient of a", gradients["a"], grad, saved["b"], False, not transpose_b)
    if "b" in gradients:
        left, right = (grad, saved["a"]) if transpose_b else (saved["a"], grad)
        yield _sample("the gradient of b", gradients["b"], left, right, True, False)


def _sample(
    name: str, result: Tensor, left: Tensor, right: Tensor, transpose_left: bool, transpose_right: bool
) -> Sample:
    rows = sample_positions(result.shape[-2])
    parts = []
    for index in sample_positions(math.prod(result.shape[:2]), _SAMPLED_MATRICES):
        left_rows = _columns(left, index, rows).T if transpose_left else _rows(left, index, rows)
        matrix = _columns(right, index, slice(None))
        estimate = reference.product(in_range(left_rows), in_range(matrix.T if transpose_right else matrix))
        parts.append((_rows(result, index, rows), *estimate))
    actual, expected, scale = map(np.stack, zip(*parts, strict=True))
    return Sample(name, actual, expected, scale, tensor_dtype(result))


def _rows(tensor: Tensor, index: int, rows: list[int]) -> Array:
    height, width = tensor.shape[-2:]
    return pick_rows(tensor, width, [index * height + row for row in rows])


def _columns(tensor: Tensor, index: int, columns: list[int] | slice) -> Array:
    height, width = tensor.shape[-2:]
    first = index * height
    blocks = row_blocks(height, width)
    return np.concatenate([read_rows(tensor, width, first + start, first + stop)[:, columns] for start, stop in blocks])
