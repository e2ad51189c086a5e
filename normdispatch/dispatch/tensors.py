"""Reading and copying tensors in ways that work on a device with no kernels, and never change the source."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from normdispatch.dispatch.dtypes import Array, narrow, widen
from normdispatch.dispatch.errors import is_out_of_memory
from normdispatch.dispatch.paddle_private import copy_to, read_elements, view, wrap_array

_ELEMENTS_PER_READ = 1 << 18


def contiguous(tensor: Tensor) -> Tensor:
    """Tensor.contiguous() would change the caller's tensor, so it is given a view."""
    return tensor if tensor.is_contiguous() else made_contiguous(view(tensor))


def made_contiguous(own_view: Tensor) -> Tensor:
    """For a view that nobody else holds. Paddle's own way needs a kernel that poor devices lack."""
    try:
        return own_view.contiguous()
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        return copy_to(wrap_array(np.ascontiguousarray(own_view.numpy())), own_view.place)


def from_values(values: Array, dtype: str, place: Any) -> Tensor:
    return paddle.to_tensor(narrow(values, dtype), place=place)


def zeros(shape: Sequence[int], dtype: str, place: Any) -> Tensor:
    return paddle.to_tensor(np.zeros(shape, np.uint16 if dtype == "bfloat16" else dtype), place=place)


def read_rows(tensor: Tensor, width: int, start: int, stop: int) -> Array:
    """Float64 values of some rows of a contiguous tensor, seen as [rows, width]."""
    return widen(read_elements(tensor, start * width, stop * width)).reshape(-1, width)


def row_blocks(rows: int, width: int) -> Iterator[tuple[int, int]]:
    """(start, stop) pairs that read a whole tensor in little memory."""
    step = max(1, _ELEMENTS_PER_READ // width)
    return ((start, min(start + step, rows)) for start in range(0, rows, step))


def pick_rows(tensor: Tensor, width: int, rows: Sequence[int]) -> Array:
    return np.concatenate([read_rows(tensor, width, row, row + 1) for row in rows])
