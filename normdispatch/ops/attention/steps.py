"""Attention for one block of queries, as two guarded products around a masked softmax."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from normdispatch._paddle import tensors as storage
from normdispatch._paddle.devices import device_at
from normdispatch._paddle.tensors import Tensors, tensor_dtype
from normdispatch.autograd.copies import make_contiguous, swap_axes
from normdispatch.autograd.empty import zero_results
from normdispatch.dispatch.arguments import is_symbolic
from normdispatch.dispatch.plan import dispatch
from normdispatch.dtypes import FLOATS, compute_dtype
from normdispatch.ops.attention import extra_steps
from normdispatch.ops.attention.reference import row_keys
from normdispatch.ops.masks.op import masked_softmax
from normdispatch.ops.matmul.op import MATMUL
from normdispatch.ops.primitives import cast, constant, dtypes_of, expand, non_zero, positions, reshape, sizes

_OPERANDS = "query", "key", "value"


class Options(NamedTuple):
    scale: float
    causal: bool = False
    window: int | None = None
    softcap: float | None = None
    dropout: float = 0.0


class Position(NamedTuple):
    """Where a block lies in its call. Under tracing the lengths may be tensors."""

    first_query: int
    queries: Any
    keys: Any


def with_weights(tensors: Tensors, options: Options) -> tuple[Tensor, Tensor]:
    """The output and the weights of a whole call."""
    query, value = tensors["query"], tensors["value"]
    dtype, (batch, queries, heads, _), (_, keys, _, value_dim) = tensor_dtype(query), query.shape, value.shape
    if not is_symbolic(query) and any(0 in tensors[name].shape for name in _OPERANDS):
        # Paddle reads a 0 in a reshape as "keep this axis", so empty tensors cannot take the usual way.
        specs = {"y": ((batch, queries, heads, value_dim), dtype), "weights": ((batch, heads, queries, keys), dtype)}
        results = zero_results(specs, device_at(query.place), tensors)
        if 0 in results["weights"].shape:
            return results["y"], results["weights"]
        return results["y"], with_weights({**tensors, "value": tensors["key"]}, options)[1]
    output, weights = attend_whole(tensors, options)
    return output, cast(weights, dtype)


def attend_whole(tensors: Tensors, options: Options) -> tuple[Tensor, Tensor]:
    whole = Position(0, sizes(tensors["query"])[1], sizes(tensors["key"])[1])
    output, weights = attend(heads_first(tensors, options), options, whole)
    return cast(swap(output), tensor_dtype(tensors["query"])), weights


def swap(tensor: Tensor) -> Tensor:
    """This turns [batch, sequence, heads, dim] into [batch, heads, sequence, dim], and back."""
    return paddle.moveaxis(tensor, 1, 2) if is_symbolic(tensor) else swap_axes(tensor, 1)


def heads_first(tensors: Tensors, options: Options) -> dict[str, Tensor]:
    """The tensors as `attend` takes them. Nothing in a key that no query may see can reach a result."""
    wide = compute_dtype(*dtypes_of(*(tensors[name] for name in _OPERANDS)))
    query, key, value = (cast(swap(tensors[name]), wide) for name in _OPERANDS)
    if _may_hide_keys(tensors, options) and not (_is_harmless(key) and _is_harmless(value)):
        key, value = _without_unseen_keys(query, key, value, tensors, options)
    return {**tensors, "query": query, "key": key, "value": value}


def _may_hide_keys(tensors: Tensors, options: Options) -> bool:
    """`causal` alone hides none, since the last query sees them all."""
    queries, keys = tensors["query"].shape[1], tensors["key"].shape[1]
    if options.window and (-1 in (queries, keys) or keys - queries >= options.window):
        return True
    return any(name in tensors for name in ("mask", "padding_mask", "startend_row_indices"))


def _is_harmless(tensor: Tensor) -> bool:
    """Whether a weight of 0 is known to remove any of its values. An accelerator is not waited for to find out."""
    if is_symbolic(tensor) or not tensor.place.is_cpu_place() or not 0 < math.prod(tensor.shape) < 2**31:
        return False
    row = storage.reshape(tensor.detach(), [1, -1])
    return math.isfinite(paddle.matmul(row, row, transpose_y=True).item())


def _without_unseen_keys(query: Tensor, key: Tensor, value: Tensor, tensors: Tensors, options: Options) -> Any:
    mask, (_, heads, queries, _), keys = tensors.get("mask"), sizes(query), sizes(key)[2]
    rows = columns = None
    # Only these can hide a key from just the queries that `causal` and `window` leave to it.
    if "startend_row_indices" in tensors or (mask is not None and mask.shape[2] != 1):
        rows = positions(queries, key).reshape([1, 1, -1, 1])
    is_causal = options.causal and rows is not None
    if options.window or is_causal:
        columns = positions(keys, key, queries - keys).reshape([1, 1, 1, -1])
    masks = (None if it is None else it.detach() for it in (mask, tensors.get("padding_mask")))
    operands = key, value, *masks, rows, columns, *_ranges(tensors, heads, options.causal)
    return extra_steps.run(extra_steps.SEEN_KEYS, operands, is_causal, options.window)


def attend(block: Tensors, options: Options, position: Position) -> tuple[Tensor, Tensor]:
    """The output and the weights, with the heads first. A causal block ends at its last query's key."""
    query, key, value = (block[name] for name in _OPERANDS)
    (batch, heads, queries, dim), (_, key_heads, keys, value_dim) = sizes(query), sizes(value)
    if heads == key.shape[1]:
        weights = _weights(dispatch(MATMUL, (query, key), (True,)), block, options, position)
        return dispatch(MATMUL, (weights, value), (False,)), weights

    # The query heads that share a key head become further rows of one product, so that no key is repeated.
    shaped = paddle.reshape if is_symbolic(query) else storage.reshape
    scores = dispatch(MATMUL, (shaped(query, [batch, key_heads, -1, dim]), key), (True,))
    weights = _weights(shaped(scores, [batch, heads, queries, keys]), block, options, position)
    output = dispatch(MATMUL, (shaped(weights, [batch, key_heads, -1, keys]), value), (False,))
    return shaped(output, [batch, heads, queries, value_dim]), weights


def _weights(scores: Tensor, block: Tensors, options: Options, position: Position) -> Tensor:
    mask, padding_mask, scale, keys = block.get("mask"), block.get("padding_mask"), options.scale, sizes(scores)[3]
    if options.window or options.softcap or "sinks" in block or "startend_row_indices" in block:
        scores, scale = _logits(scores, block, options, position), 1.0
    if "sinks" in block:
        mask, padding_mask = _keeping_the_sink(mask, keys, True), _keeping_the_sink(padding_mask, keys, False)
    # The sink comes first, so `causal` still ends at the last key.
    weights = masked_softmax(scores, mask, padding_mask=padding_mask, causal=options.causal, scale=scale)
    if "sinks" in block:
        weights = extra_steps.run(extra_steps.WITHOUT_SINK, (weights,))
    if not options.dropout:
        return weights
    if is_symbolic(weights):
        return paddle.nn.functional.dropout(weights, options.dropout)
    batch, heads, queries, _ = weights.shape
    rows = np.arange(batch * heads).reshape(batch, heads, 1, 1) * position.queries + np.arange(queries)[:, None]
    seeds = row_keys(int(block["seed"].numpy()[0]), rows + position.first_query).astype(np.int64)
    return extra_steps.run(
        extra_steps.DROPOUT, (weights, paddle.to_tensor(seeds, place=weights.place)), options.dropout
    )


def _logits(scores: Tensor, block: Tensors, options: Options, position: Position) -> Tensor:
    _, heads, queries, keys = sizes(scores)
    rows = columns = sinks = None
    if options.window or "startend_row_indices" in block:
        rows = positions(queries, scores, position.first_query).reshape([1, 1, -1, 1])
    if options.window:
        columns = positions(keys, scores, position.queries - position.keys).reshape([1, 1, 1, -1])
    if "sinks" in block:
        sinks = reshape(cast(block["sinks"], tensor_dtype(scores)), [1, heads, 1, 1])
    tensors = scores, sinks, rows, columns, *_ranges(block, heads, options.causal)
    return extra_steps.run(extra_steps.LOGITS, tensors, options.scale, options.softcap, options.window)


def _ranges(tensors: Tensors, heads: int, causal: bool) -> list[Tensor | None]:
    """The start and the end of each of the two ranges of queries that startend_row_indices hides a key from."""
    if (indices := tensors.get("startend_row_indices")) is None:
        return [None] * 4
    if indices.shape[1] not in (1, heads):
        indices = paddle.repeat_interleave(make_contiguous(indices), heads // indices.shape[1], 1)
    bounds = [reshape(it, [*sizes(it)[:2], 1, -1]) for it in indices.unbind(3)]
    is_both_ends = len(bounds) == 2 and not causal
    return [bounds[0], None, None, bounds[1]] if is_both_ends else [*bounds, *[None] * (4 - len(bounds))]


def _keeping_the_sink(mask: Tensor | None, keys: Any, may_add: bool) -> Tensor | None:
    if mask is None:
        return None
    is_added = may_add and tensor_dtype(mask) in FLOATS
    mask = mask if is_symbolic(mask) else make_contiguous(mask)
    mask = cast(mask, compute_dtype(tensor_dtype(mask))) if is_added else cast(non_zero(mask), "float32")
    leading = sizes(mask)[:-1]
    first = expand(constant(0.0 if is_added else 1.0, mask), [*leading, 1])
    joined = paddle.concat([first, expand(mask, [*leading, keys])], -1)
    return joined if is_added else non_zero(joined)
