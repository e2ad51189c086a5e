"""Batched products of any rank, through the guarded op that attention's steps use."""

from collections.abc import Sequence

import numpy as np
from paddle import Tensor

from normdispatch._paddle.amp import auto_cast_dtype
from normdispatch._paddle.devices import is_on
from normdispatch._paddle.tensors import is_allocated, tensor_dtype
from normdispatch.dtypes import FLOATS
from normdispatch.ops.matmul.op import matmul


def are_plain(*tensors: object) -> bool:
    """Return whether these are ordinary float tensors, not empty, on one device. Paddle's ops get any others."""
    return all(
        isinstance(it, Tensor)
        and it.is_dense()
        and is_allocated(it)
        and tensor_dtype(it) in FLOATS
        and 0 not in it.shape
        and is_on(it, tensors[0].place)  # type: ignore[attr-defined]
        for it in tensors
    )


def as_auto_cast_would(tensor: Tensor) -> Tensor:
    dtype = auto_cast_dtype("matmul_v2", tensor)
    return tensor if dtype is None or tensor.dtype == dtype else tensor.astype(dtype)


def broadcast(a: Sequence[int], b: Sequence[int]) -> list[int] | None:
    if a == b:
        return list(a)
    try:
        return list(np.broadcast_shapes(tuple(a), tuple(b)))
    except ValueError:
        return None


def with_batch(tensor: Tensor, batch: Sequence[int], new_batch: Sequence[int]) -> Tensor:
    """Broadcast the axes before the last two to `batch`, and reshape them to `new_batch`."""
    *own, rows, columns = tensor.shape
    if own != batch:
        tensor = tensor.expand([*batch, rows, columns])
    return tensor if batch == new_batch else tensor.reshape([*new_batch, rows, columns])


def batch_and_heads(batch: Sequence[int]) -> list[int]:
    return [batch[0], 1] if len(batch) == 1 else [int(np.prod(batch[:-1])), batch[-1]]


def guarded_product(a: Tensor, b: Tensor, transpose_b: bool, batch: list[int]) -> Tensor:
    pair = batch_and_heads(batch)
    return with_batch(matmul(with_batch(a, batch, pair), with_batch(b, batch, pair), transpose_b), pair, batch)
