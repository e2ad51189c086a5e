"""Try an adapter's reading of a library's attention code against that code, on a small input on the CPU.

The adapter runs on `formula` in place of `nd.attention`, so no kernel, setting or statistic is involved.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from normdispatch._paddle.devices import call_isolated, default_place, host_place
from normdispatch.dispatch.tolerances import tolerance
from normdispatch.ops.attention.reference import visible

BATCH, LENGTH, HEADS, KEY_HEADS, DIM = 2, 5, 4, 2, 8
GROUPS = HEADS // KEY_HEADS


def agree(results: Callable[[], Iterable[tuple[Tensor, Tensor]]]) -> bool:
    """Return whether each pair of a stock result and ours is equal. Code that raises is not the code that we know."""
    try:
        with default_place(host_place()):
            return call_isolated(None, False, lambda: all(_is_close(*pair) for pair in results()))
    except Exception:
        return False


def _is_close(stock: Tensor, ours: Tensor) -> bool:
    expected, actual = stock.numpy(), ours.numpy()
    allowed = tolerance("float32").guard * np.abs(expected).max()
    return expected.shape == actual.shape and bool(np.abs(actual - expected).max() <= allowed)


def sample(*shape: int, seed: int = 0) -> Tensor:
    """The values are large enough that a cap on the scores would show."""
    values = 3 * np.random.default_rng([seed, *shape]).normal(size=shape)
    return paddle.to_tensor(values.astype("float32"), place=host_place())


def operands() -> tuple[Tensor, Tensor, Tensor]:
    query, key, value = (sample(BATCH, LENGTH, it, DIM, seed=i) for i, it in enumerate([HEADS, KEY_HEADS, KEY_HEADS]))
    return query, key, value


def formula(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    sinks: Tensor | None = None,
    startend_row_indices: Tensor | None = None,
    **others: Any,
) -> Tensor:
    """What `nd.attention` gives for a trial's calls, which have no dropout and ask for no weights."""
    heads, dim = query.shape[2:]
    q, k, v = (np.repeat(it.numpy().astype("float64"), heads // it.shape[2], 2) for it in (query, key, value))
    scores = np.einsum("bqhd,bkhd->bhqk", q, k) * (1 / math.sqrt(dim) if scale is None else scale)
    queries, keys = scores.shape[2:]
    ranges = (
        [] if startend_row_indices is None else list(np.moveaxis(startend_row_indices.numpy(), 3, 0)[:, :, :, None])
    )
    keep = visible(np.arange(queries)[:, None], np.arange(keys), keys - queries, {"causal": causal}, ranges)
    weights = np.exp(scores + (0 if mask is None else mask.numpy())) * keep
    weights /= weights.sum(3, keepdims=True) + (0 if sinks is None else np.exp(sinks.numpy())[:, None, None])
    return paddle.to_tensor(np.einsum("bhqk,bkhd->bqhd", weights, v).astype("float32"), place=host_place())
