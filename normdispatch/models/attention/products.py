"""Batched products of any rank, through the guarded op that attention's steps use."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from paddle import Tensor

from normdispatch._paddle.amp import auto_cast_dtype
from normdispatch._paddle.devices import HAS_ACCELERATOR, is_grad_enabled, is_on_host
from normdispatch._paddle.tensors import is_allocated, made_contiguous, tensor_dtype, view
from normdispatch.autograd.copies import transfer
from normdispatch.dtypes import FLOATS
from normdispatch.ops.matmul.op import matmul


def is_plain(value: Any) -> bool:
    """Return whether this is an ordinary float tensor that is not empty. Paddle's own ops get any other."""
    is_dense = isinstance(value, Tensor) and value.is_dense()
    return bool(is_dense and is_allocated(value) and tensor_dtype(value) in FLOATS and 0 not in value.shape)


def on_one_device(*tensors: Any) -> tuple[Any, ...]:
    """Paddle's ops move an operand from the host by themselves, and its fallback kernels do leave some there."""
    place = HAS_ACCELERATOR and next((it.place for it in tensors if it is not None and not is_on_host(it)), None)
    if not place:
        return tensors
    return tuple(transfer(it, place) if it is not None and is_on_host(it) else it for it in tensors)


def as_auto_cast_would(tensor: Tensor) -> Tensor:
    dtype = auto_cast_dtype("matmul_v2", tensor) if HAS_ACCELERATOR else None
    return tensor if dtype is None or tensor.dtype == dtype else tensor.astype(dtype)


def broadcast(a: Sequence[int], b: Sequence[int]) -> list[int] | None:
    if a == b:
        return list(a)
    pairs = list(itertools.zip_longest(reversed(a), reversed(b), fillvalue=1))[::-1]
    return [max(pair) for pair in pairs] if all(x == y or 1 in (x, y) for x, y in pairs) else None


def with_batch(tensor: Tensor, batch: Sequence[int], new_batch: Sequence[int]) -> Tensor:
    """Broadcast the axes before the last two to `batch`, and reshape them to `new_batch`."""
    *own, rows, columns = tensor.shape
    if own != batch:
        tensor = tensor.expand([*batch, rows, columns])
    return tensor if batch == new_batch else tensor.reshape([*new_batch, rows, columns])


def batch_and_heads(batch: Sequence[int]) -> list[int]:
    return [batch[0], 1] if len(batch) == 1 else [math.prod(batch[:-1]), batch[-1]]


def copy_of(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.is_contiguous() else made_contiguous(view(tensor))


def guarded_product(a: Tensor, b: Tensor, transpose_b: bool, batch: list[int]) -> Tensor:
    """Paddle's product saves a copy of a strided operand, so the layer may change the original before backward."""
    if is_grad_enabled():
        a, b = (it if it.is_contiguous() else copy_of(it) for it in (a, b))
    pair = batch_and_heads(batch)
    return with_batch(matmul(with_batch(a, batch, pair), with_batch(b, batch, pair), transpose_b), pair, batch)
