"""The small steps behind attention's options. They are ops so that they too are guarded, and fall back to the host."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import paddle
from paddle import Tensor

from normdispatch._paddle.tensors import contiguous, tensor_dtype
from normdispatch.autograd.copies import linear_map
from normdispatch.dispatch.arguments import is_symbolic
from normdispatch.dispatch.contract import COMPOSED, HOST, TensorSpec
from normdispatch.dispatch.op import Description, Op
from normdispatch.dispatch.plan import dispatch
from normdispatch.dispatch.settings import scoped
from normdispatch.dtypes import FLOATS, compute_dtype
from normdispatch.ops.attention.reference import KEY_STEP, MULTIPLIERS, keep_factor, threshold
from normdispatch.ops.define import define
from normdispatch.ops.primitives import cast, constant, expand, non_zero, positions, select, sizes
from normdispatch.verify.sampling import spans

Specs = Mapping[str, TensorSpec]

FLAGS_PER_BLOCK = 1 << 21


def run(op: Op, tensors: tuple[Tensor | None, ...], *options: Any) -> Any:
    """A user who allows only the backends of the products and the softmax does not mean to forbid these."""
    with scoped(backends=(COMPOSED, HOST), make_plan=None):
        return dispatch(op, tensors, options)


def _like(spec: TensorSpec, more_keys: int = 0) -> TensorSpec:
    return TensorSpec((*spec.shape[:-1], -1 if spec.shape[-1] == -1 else spec.shape[-1] + more_keys), spec.dtype)


def _hidden_by_position(
    rows: Tensor | None, columns: Tensor | None, ranges: Sequence[Tensor | None], window: int | None
) -> list[Tensor]:
    """`rows` holds each query's index, and `columns` the index of the query that is level with each key."""
    hidden = []
    if window is not None and rows is not None:
        hidden.append((rows - columns).abs() >= constant(min(window, 2**53), rows))
    for start, end in ranges[:2], ranges[2:]:
        sides = [] if start is None else [start.astype("int64") <= rows]
        sides += [] if end is None else [end.astype("int64") > rows]
        hidden += [functools.reduce(paddle.logical_and, sides)] if sides else []
    return hidden


def _kept_by(mask: Tensor) -> Tensor:
    if (dtype := tensor_dtype(mask)) not in FLOATS:
        return non_zero(mask)
    mask = cast(mask, compute_dtype(dtype))
    return paddle.logical_not(mask <= constant(-math.inf, mask))


def _by_key_head(keep: Tensor, key_heads: int) -> Tensor:
    """Whether any row of [batch, heads, queries, keys] keeps a key, in a shape that broadcasts to the keys'."""
    batch, _, _, keys = sizes(keep)
    groups = 1 if keep.shape[1] == 1 else key_heads
    return paddle.any(keep.reshape([batch, groups, -1, keys]), 2).reshape([batch, groups, keys, 1])


def _query_blocks(rows: Tensor, mask: Tensor | None, per_query: int) -> Iterator[tuple[Tensor, Tensor | None]]:
    """A few queries at a time, so that memory stays linear in the lengths."""
    if is_symbolic(rows) or rows.shape[2] * per_query <= FLAGS_PER_BLOCK:
        yield rows, mask
        return
    for span in spans(rows.shape[2], max(1, FLAGS_PER_BLOCK // per_query)):
        cut = functools.partial(paddle.slice, axes=[2], starts=[span.start], ends=[span.stop])
        yield contiguous(cut(rows)), mask if mask is None or mask.shape[2] == 1 else contiguous(cut(mask))


def _describe_seen_keys(inputs: Specs, causal: bool, window: int | None) -> Description:
    outputs = {"keys": _like(inputs["key"]), "values": _like(inputs["value"])}
    return Description(outputs, {"causal": causal, "window": window})


@define(
    "attention.seen_keys",
    masks=("mask", "padding_mask"),
    without_gradient=("mask", "padding_mask"),
    describe=_describe_seen_keys,
    independent_axis={
        **dict.fromkeys(("key", "value", "keys", "values"), 2),
        **dict.fromkeys(
            ("mask", "padding_mask", "columns", "lower_start", "lower_end", "upper_start", "upper_end"), -1
        ),
    },
)
def SEEN_KEYS(
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    padding_mask: Tensor | None = None,
    rows: Tensor | None = None,
    columns: Tensor | None = None,
    lower_start: Tensor | None = None,
    lower_end: Tensor | None = None,
    upper_start: Tensor | None = None,
    upper_end: Tensor | None = None,
    *,
    causal: bool = False,
    window: int | None = None,
) -> tuple[Tensor, Tensor]:
    """A product would carry a NaN from an unfilled cache into every row, even under a weight of 0.

    Without `rows`, the mask is the same for all queries.
    """
    ranges, key_heads = (lower_start, lower_end, upper_start, upper_end), key.shape[1]

    def seen_by(queries: Tensor, their_mask: Tensor | None) -> Tensor:
        hidden = _hidden_by_position(queries, columns, ranges, window) + ([columns > queries] if causal else [])
        kept = [*map(paddle.logical_not, hidden), *([] if their_mask is None else [_kept_by(their_mask)])]
        return _by_key_head(functools.reduce(paddle.logical_and, kept), key_heads)

    conditions = []
    if rows is not None:
        heads = max(it.shape[1] for it in (rows, mask, lower_start) if it is not None)
        blocks = _query_blocks(rows, mask, key.shape[0] * heads * key.shape[2])
        conditions.append(functools.reduce(paddle.logical_or, itertools.starmap(seen_by, blocks)))
    else:
        if mask is not None:
            conditions.append(_by_key_head(_kept_by(mask), key_heads))
        if window is not None and columns is not None:
            conditions.append((columns > constant(-min(window, 2**53), columns)).reshape([1, 1, -1, 1]))
    if padding_mask is not None:
        batch, keys = sizes(padding_mask)
        conditions.append(non_zero(padding_mask).reshape([batch, 1, keys, 1]))
    is_seen = functools.reduce(paddle.logical_and, conditions)
    return select(is_seen, key, 0.0), select(is_seen, value, 0.0)


def _describe_logits(inputs: Specs, scale: float, softcap: float | None, window: int | None) -> Description:
    options = {"scale": scale, "softcap": softcap, "window": window}
    return Description({"logits": _like(inputs["scores"], "sinks" in inputs)}, options)


@define(
    "attention.logits",
    describe=_describe_logits,
    independent_rows=("scores", "sinks", "rows", "columns", "lower_start", "lower_end", "upper_start", "upper_end"),
)
def LOGITS(
    scores: Tensor,
    sinks: Tensor | None = None,
    rows: Tensor | None = None,
    columns: Tensor | None = None,
    lower_start: Tensor | None = None,
    lower_end: Tensor | None = None,
    upper_start: Tensor | None = None,
    upper_end: Tensor | None = None,
    *,
    scale: float = 1.0,
    softcap: float | None = None,
    window: int | None = None,
) -> Tensor:
    """The scaled and capped scores, with -inf where a position hides them, and with the sink in a new first column."""
    hidden = _hidden_by_position(rows, columns, (lower_start, lower_end, upper_start, upper_end), window)
    keep = paddle.logical_not(functools.reduce(paddle.logical_or, hidden)) if hidden else None
    logits = scores * constant(scale, scores)
    if softcap is not None:
        logits = paddle.tanh(logits / constant(softcap, scores)) * constant(softcap, scores)
    logits = select(keep, logits, -math.inf)
    return logits if sinks is None else paddle.concat([expand(sinks, [*sizes(logits)[:-1], 1]), logits], -1)


@define(
    "attention.without_sink",
    describe=lambda inputs: Description({"rest": _like(inputs["weights"], -1)}, {}),
    independent_rows=("weights",),
)
def WITHOUT_SINK(weights: Tensor) -> Tensor:
    """On a device without kernels, Paddle's gradient of a slice is strided, and that of `index_select` crashes."""

    def rest(tensor: Tensor) -> Tensor:
        return paddle.slice(tensor, [tensor.ndim - 1], [1], [2**31 - 1])

    def with_zeros(grad: Tensor) -> Tensor:
        return paddle.concat([expand(constant(0.0, grad), [*grad.shape[:-1], 1]), grad], -1)

    if is_symbolic(weights):
        return rest(weights)
    return linear_map(weights, lambda tensor: contiguous(rest(tensor)), with_zeros, rest)


@define(
    "attention.dropout",
    describe=lambda inputs, rate: Description({"applied": _like(inputs["weights"])}, {"rate": rate}),
    independent_rows=("weights", "row_keys"),
)
def DROPOUT(weights: Tensor, row_keys: Tensor, *, rate: float = 0.0) -> Tensor:
    """This is the hash of `reference.kept`, in int64 because Paddle has no uint32. No product reaches 2**63."""

    def wrapped(bits: Tensor) -> Tensor:
        return paddle.bitwise_and(bits, constant(0xFFFFFFFF, bits))

    def folded(bits: Tensor, shift: int) -> Tensor:
        return paddle.bitwise_xor(bits, paddle.bitwise_right_shift(bits, constant(shift, bits)))

    bits = wrapped(row_keys + positions(weights.shape[-1], weights) * constant(KEY_STEP, row_keys))
    for shift, multiplier in zip((16, 15), MULTIPLIERS, strict=True):
        bits = wrapped(folded(bits, shift) * constant(multiplier, bits))
    is_kept = folded(bits, 15) >= constant(threshold(rate), bits)
    return select(is_kept, weights * constant(keep_factor(rate), weights), 0.0)
