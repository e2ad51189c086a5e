"""Reading and copying tensors in ways that work on a device with no kernels, and never change the source."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from normdispatch.dispatch.dtypes import Array, narrow, widen
from normdispatch.dispatch.errors import is_out_of_memory
from normdispatch.dispatch.paddle_private import copy_to, read_elements, wrap_array


def contiguous(tensor: Tensor) -> Tensor:
    """Tensor.contiguous() would change the caller's tensor, and clone() needs a kernel that poor devices lack."""
    if tensor.is_contiguous():
        return tensor
    try:
        return tensor.clone()
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        return copy_to(wrap_array(np.ascontiguousarray(tensor.numpy())), tensor.place)


def from_values(values: Array, dtype: str, place: Any) -> Tensor:
    return paddle.to_tensor(narrow(values, dtype), place=place)


def zeros(shape: Sequence[int], dtype: str, place: Any) -> Tensor:
    return paddle.to_tensor(np.zeros(shape, np.uint16 if dtype == "bfloat16" else dtype), place=place)


def read_rows(tensor: Tensor, width: int, start: int, stop: int) -> Array:
    """Float64 values of some rows of a contiguous tensor, seen as [rows, width]."""
    return widen(read_elements(tensor, start * width, stop * width)).reshape(-1, width)


def pick_rows(tensor: Tensor, width: int, rows: Sequence[int]) -> Array:
    return np.concatenate([read_rows(tensor, width, row, row + 1) for row in rows])
