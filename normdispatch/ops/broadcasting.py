"""Reading, for the guard, the rows of a tensor that broadcasts against a larger one of the same rank."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from paddle import Tensor

from normdispatch.dispatch.dtypes import Array
from normdispatch.dispatch.tensors import pick_rows


def source_rows(rows: Sequence[int] | Array, shape: Sequence[int], source_shape: Sequence[int]) -> Array:
    """For some rows of `shape`, the rows of `source_shape` that broadcast to them."""
    index = np.unravel_index(rows, (1, *shape[:-1]))
    return np.asarray(np.ravel_multi_index(index, (1, *source_shape[:-1]), mode="clip"))


def broadcast_rows(source: Tensor, source_shape: Sequence[int], rows: Sequence[int], shape: Sequence[int]) -> Array:
    return pick_rows(source, source_shape[-1], source_rows(rows, shape, source_shape).tolist())
