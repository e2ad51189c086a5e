"""Attention in float64 NumPy, and the rows and keys of a real call that the guard compares with it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from normdispatch.dispatch.contract import Call
from normdispatch.dtypes import FLOATS, Array, compute_dtype, round_values, widen
from normdispatch.ops.estimates import Estimate, in_range
from normdispatch.verify.sampling import BLOCK_VALUES, Block, Reader, Readers, Sample, sample_positions, spans
from normdispatch.verify.tolerances import tolerance

# These define dropout's hash, which every backend shares. docs/reference/contract.md spells it out.
KEY_STEP, MULTIPLIERS = 0x61C88647, (0x21F0AAAD, 0x735A2D97)

_SMALLEST_WEIGHT_OF_NOTE = 1e-12
# Under a causal mask few queries see the late keys, so checking those costs time that is linear in the length.
_LATE_KEYS = 192
_NEGLIGIBLE_EXPONENT = -800
# The keys are taken so many at a time, and fewer if they are wide, so that memory does not grow with the length.
_MOST_KEYS, _MOST_KEY_VALUES = 1 << 12, 1 << 18
_MOST_KEPT = 4


def row_keys(seed: int, rows: Array) -> Array:
    """Each row's 32 random bits, by SplitMix64."""
    bits = np.uint64(seed % 2**64) + (rows.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, multiplier in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(multiplier)
    return np.asarray(bits ^ bits >> np.uint64(31)).astype(np.uint32)


def threshold(rate: float) -> int:
    return round(rate * 2**32)


def keep_factor(rate: float) -> float:
    return 0.0 if rate == 1 else 1 / (1 - rate)


def kept(seed: int, rows: Array, keys: Array, rate: float) -> Array:
    """The factor of each weight under dropout. `rows` counts over the batch, the heads and the queries."""
    bits = row_keys(seed, rows) + keys.astype(np.uint32) * np.uint32(KEY_STEP)
    for shift, multiplier in zip((16, 15), MULTIPLIERS, strict=True):
        bits = (bits ^ bits >> np.uint32(shift)) * np.uint32(multiplier)
    draws = (bits ^ bits >> np.uint32(15)).astype(np.int64)
    return np.asarray(np.where(draws >= threshold(rate), keep_factor(rate), 0.0))


def visible(rows: Array, keys: Array, offset: int, options: Mapping[str, Any], ranges: Sequence[Array]) -> Array:
    """Where a query's position lets it see a key. `offset` is the keys less the queries."""
    keep = np.ones((), bool)
    if options.get("causal"):
        keep = keep & (keys <= rows + offset)
    if options.get("window"):
        keep = keep & (np.abs(rows + offset - keys) < options["window"])
    if len(ranges) == 1 or (len(ranges) == 2 and not options.get("causal")):
        return np.asarray(keep & (rows < ranges[0]) & (rows >= (ranges[1] if len(ranges) == 2 else 0)))
    for start, end in zip(ranges[::2], ranges[1::2], strict=True):
        keep = keep & ~((start <= rows) & (rows < end))
    return keep


class Tile(NamedTuple):
    """Some queries against some keys, with any leading axes. The others broadcast to [..., queries, keys]."""

    query: Array
    key: Array
    value: Array
    addend: Array | None
    keep: Array
    kept: Array | float
    sink: Array | float  # It is -inf if there is none.


class Normaliser(NamedTuple):
    """What a row's softmax takes from all of its keys."""

    highest: Array
    total: Array
    size: Array  # This bounds the terms behind any of the row's scores.


class Formula:
    """`wide` is the dtype of the sums, and `precisions` are those that their terms may have been rounded to."""

    def __init__(self, scale: float, softcap: float | None, wide: str, precisions: Sequence[str | None]) -> None:
        self._scale, self._softcap, self._wide = scale, softcap, wide
        self._share = tolerance(wide).relative / tolerance(wide, *precisions).relative

    def _scores(self, tile: Tile) -> Array:
        scores: Array = tile.query * self._scale @ tile.key.swapaxes(-1, -2)
        return self._softcap * np.tanh(scores / self._softcap) if self._softcap else scores

    def _added(self, scores: Array, tile: Tile) -> Array:
        """Under a mask of -1e9, float32 keeps nothing of the scores."""
        return scores if tile.addend is None else round_values(scores + tile.addend, self._wide)

    def normaliser(self, tile: Tile, others: Iterable[Tile] = ()) -> Normaliser:
        """`others` have the rest of the keys."""
        highest, total, size = np.asarray(tile.sink), np.zeros(1), np.zeros(1)
        for part in itertools.chain([tile], others):
            logits = np.where(part.keep, self._added(self._scores(part), part), -np.inf)
            before, highest = highest, np.maximum(logits.max(-1, keepdims=True), highest)
            shift = np.where(highest == -np.inf, 0, highest)
            logits -= shift
            total = total * np.exp(before - shift) + np.exp(logits, out=logits).sum(-1, keepdims=True)
            size = np.maximum(size, self.score_bound(part))
        total = total + np.exp(tile.sink - shift)
        return Normaliser(shift, np.where(total == 0, 1, total), size)

    def score_bound(self, tile: Tile) -> Array:
        longest = np.sqrt(np.einsum("...d,...d", tile.key, tile.key).max(-1))[..., None, None]
        return np.asarray(np.linalg.norm(tile.query, axis=-1, keepdims=True) * longest * abs(self._scale))

    def weights(self, tile: Tile, normaliser: Normaliser) -> Estimate:
        """A logit's error becomes a relative error of its weight, and through the total, of the others in its row."""
        scores, (highest, total, size), unit = self._scores(tile), normaliser, tolerance(self._wide).relative
        exponents = np.where(tile.keep, self._added(scores, tile), -np.inf) - highest
        weights, is_hidden = np.exp(exponents) / total, exponents == -np.inf
        leeway = (self._added(scores + unit * size / 16, tile) - self._added(scores - unit * size / 16, tile)) / unit
        errors = np.where(weights == 0, 0, weights * (leeway - exponents / 8) * self._share)
        scale = weights * (1 + errors.sum(-1, keepdims=True)) + errors + _SMALLEST_WEIGHT_OF_NOTE
        return Estimate(weights, np.where(is_hidden, 0, scale))

    def product(self, left: Estimate, right: Array) -> Estimate:
        return self.sum_of_products([(left, right)])

    def sum_of_products(self, pairs: Iterable[tuple[Estimate, Array]]) -> Estimate:
        """Rounding the terms gives errors that add up like a random walk. A long sum may drift by far more."""
        value = squares = sizes = np.zeros(1)
        for left, right in pairs:
            value, sizes = value + left.value @ right, sizes + left.scale @ np.abs(right)
            squares = squares + np.square(left.scale) @ np.square(right)
        return Estimate(value, np.abs(value) + np.sqrt(squares) + self._share * sizes)

    def output(self, tile: Tile) -> Estimate:
        return self.output_of([tile], self.normaliser(tile))

    def output_of(self, tiles: Iterable[Tile], normaliser: Normaliser) -> Estimate:
        return self.sum_of_products((_times(self.weights(it, normaliser), it.kept), it.value) for it in tiles)

    def row_sums(self, grad: Array, y: Estimate) -> Estimate:
        sums = self.product(Estimate(y.value[..., None, :], y.scale[..., None, :]), grad[..., None])
        return Estimate(sums.value[..., 0], sums.scale[..., 0])

    def logits_gradient(self, tile: Tile, weights: Estimate, grad: Array, row_sums: Estimate) -> Estimate:
        dweights = _times(self.product(Estimate(grad, np.abs(grad)), tile.value.swapaxes(-1, -2)), tile.kept)
        return Estimate(
            weights.value * (dweights.value - row_sums.value), weights.scale * (dweights.scale + row_sums.scale)
        )

    def scores_gradient(self, tile: Tile, dlogits: Estimate) -> Estimate:
        slope = 1 - np.square(self._scores(tile) / self._softcap) if self._softcap else 1
        return Estimate(dlogits.value * slope * self._scale, dlogits.scale * abs(self._scale))

    def key_and_value_gradients(
        self, tile: Tile, weights: Estimate, dscores: Estimate, grad: Array
    ) -> tuple[Estimate, Estimate]:
        applied = _times(weights, tile.kept)
        return self.product(_transposed(dscores), tile.query), self.product(_transposed(applied), grad)

    def sink_gradient(self, tile: Tile, normaliser: Normaliser, row_sums: Estimate) -> Estimate:
        """It has a term for each row."""
        exponent = tile.sink - normaliser.highest
        weight = np.exp(exponent) / normaliser.total
        growth = np.where(weight == 0, 0, 1 + (normaliser.size - exponent) / 8 * self._share)
        return Estimate(-weight * row_sums.value, weight * growth * row_sums.scale)

    def summed(self, terms: Estimate, axes: tuple[int, ...]) -> Estimate:
        value, sizes, squares = (it.sum(axes, keepdims=True) for it in (*terms, np.square(terms.scale)))
        return Estimate(value, np.abs(value) + np.sqrt(squares) + self._share * sizes)


def _times(estimate: Estimate, factor: Array | float) -> Estimate:
    return Estimate(estimate.value * factor, estimate.scale * factor)


def _transposed(estimate: Estimate) -> Estimate:
    return Estimate(estimate.value.swapaxes(-1, -2), estimate.scale.swapaxes(-1, -2))


def precisions(call: Call) -> list[str | None]:
    """Accelerators may multiply float32 in TF32, which has float16's ten bits."""
    dtypes = [spec.dtype for name, spec in call.inputs.items() if name != "padding_mask"]
    return [*dtypes, "float16" if call.dtype == "float32" and call.device != "cpu" else None]


def _head_of(tensor: Reader, batch: int, head: int, rows: Sequence[int]) -> Array:
    """Some rows of one head of a [batch, sequence, heads, dim] tensor, which is read in pieces to bound the memory."""
    _, length, heads, dim = tensor.shape
    if isinstance(rows, range):
        runs = [rows[it.start : it.stop] for it in spans(len(rows), max(1, 16 * BLOCK_VALUES // (heads * dim)))]
    else:
        runs = [range(row, row + 1) for row in rows]
    bounds = (((batch * length + it) * heads * dim for it in (run.start, run.stop)) for run in runs)
    return np.concatenate([widen(tensor.stored(*it).reshape(-1, heads, dim)[:, head].copy()) for it in bounds])


class _Head:
    """One head of one sample of a real call. Its rows and columns are ranges or tuples."""

    def __init__(self, call: Call, tensors: Readers, batch: int, head: int) -> None:
        self._options, self._tensors, self.batch, self.index = call.options, tensors, batch, head
        (batches, self.queries, heads, dim), (_, self.keys, _, value_dim) = (
            tensors["query"].shape,
            tensors["value"].shape,
        )
        self._shape, self._first_row = (batches, heads, self.queries, self.keys), (batch * heads + head) * self.queries
        wide = compute_dtype(
            *(it.dtype for name, it in call.inputs.items() if name in ("query", "key", "value", "mask"))
        )
        self.formula = Formula(call.options["scale"], call.options["softcap"], wide, precisions(call))
        self._sink = tensors["sinks"].read(head, head + 1)[0] if "sinks" in tensors else -np.inf
        self._step = max(1, min(_MOST_KEYS, _MOST_KEY_VALUES // max(dim, value_dim)))
        self._read: dict[Hashable, Any] = {}

    def rows_of(self, tensor: Reader, rows: Sequence[int]) -> Array:
        return _head_of(tensor, self.batch, self.index, rows)

    def spans(self) -> Iterator[range]:
        step = max(1, min(4 * BLOCK_VALUES // min(self.keys, self._step), _MOST_KEYS))
        return (range(it, min(it + step, self.queries)) for it in range(0, self.queries, step))

    def may_see(self, rows: Sequence[int], picked: Sequence[int] | None) -> bool:
        """A float mask also hides the keys that it puts further below their row's best than any score makes up."""
        tile = next(self.tiles(rows, picked))
        if tile.addend is None or not tile.keep.any():
            return bool(tile.keep.any())
        best, bound = np.full(1, -np.inf), np.zeros(1)
        for part in self.tiles(rows):
            best = np.maximum(best, np.where(part.keep, cast(Array, part.addend), -np.inf).max(-1, keepdims=True))
            bound = np.maximum(bound, self.formula.score_bound(part))
        return bool((tile.keep & ~(tile.addend - best + 2 * bound < _NEGLIGIBLE_EXPONENT)).any())

    def normaliser(self, rows: Sequence[int]) -> Normaliser:
        tiles = self.tiles(rows)
        return self.formula.normaliser(next(tiles), tiles)

    def tiles(self, rows: Sequence[int], picked: Sequence[int] | None = None) -> Iterator[Tile]:
        """The rows against the picked keys, or against all of them, a block at a time."""
        query = self._kept(("query", rows), lambda: in_range(self.rows_of(self._tensors["query"], rows)))
        queries = np.array(rows)[:, None]
        for columns in spans(self.keys, self._step) if picked is None else [picked]:
            key, value, is_real, ranges = self._kept(columns, functools.partial(self._columns, columns))
            keys, addend = np.asarray(columns), None
            keep = visible(queries, keys, self.keys - self.queries, self._options, ranges) & is_real
            if mask := self._tensors.get("mask"):
                values = np.broadcast_to(self._mask(mask, rows, columns), (len(rows), len(columns)))
                addend, keep = (values, keep) if mask.dtype in FLOATS else (None, keep & (values != 0))
            factors: Array | float = 1.0
            if seed := self._tensors.get("seed"):
                factors = kept(int(seed.stored(0, 1)[0]), self._first_row + queries, keys, self._options["dropout"])
            yield Tile(query, key, value, addend, keep, factors, self._sink)

    def _kept(self, name: Hashable, read: Callable[[], Any]) -> Any:
        """The last few reads are kept, which for an ordinary call are all of them."""
        value = self._read[name] = self._read.pop(name) if name in self._read else read()
        if len(self._read) > _MOST_KEPT:
            del self._read[next(iter(self._read))]
        return value

    def _columns(self, columns: Sequence[int]) -> tuple[Array, Array, Array, list[Array]]:
        """The keys, the values, where they are no padding, and the ranges of queries that may not see them."""

        def of_keys(tensor: Reader, head: int) -> Array:
            """The tensor is [batch, heads, keys, n]."""
            first = (self.batch % tensor.shape[0] * tensor.shape[1] + head) * self.keys
            return Block([first + it for it in columns], range(tensor.shape[3]), tensor.shape[3]).of(tensor)

        heads, is_real, ranges = self._shape[1], np.ones(len(columns), bool), []
        if padding := self._tensors.get("padding_mask"):
            is_real = of_keys(padding._replace(shape=(padding.shape[0], 1, self.keys, 1)), 0)[:, 0] != 0
        if indices := self._tensors.get("startend_row_indices"):
            ranges = list(of_keys(indices, self.index * indices.shape[1] // heads).T)
        key, value = (
            np.where(
                is_real[:, None], in_range(_head_of(it, self.batch, self.index * it.shape[2] // heads, columns)), 0
            )
            for it in (self._tensors["key"], self._tensors["value"])
        )
        return key, value, is_real, ranges

    def _mask(self, mask: Reader, rows: Sequence[int], columns: Sequence[int]) -> Array:
        parts = []
        for span in [columns] if isinstance(columns, range) else spans(self.keys, self._step):
            if offsets := [it - span.start for it in columns if it in span]:
                values = Block([self._first_row + row for row in rows], span, self.keys).of_broadcast(mask, self._shape)
                parts.append(np.broadcast_to(values, (len(rows), len(span)))[:, offsets])
        return np.concatenate(parts, 1)


def _sampled_heads(call: Call, tensors: Readers) -> Iterator[tuple[_Head, tuple[int, ...]]]:
    batch, queries, heads, _ = call.inputs["query"].shape
    for index in sample_positions(batch * heads, 3):
        yield _Head(call, tensors, *divmod(index, heads)), tuple(sample_positions(queries))


def sample_forward(call: Call, inputs: Readers, outputs: Readers) -> Iterator[Sample]:
    for head, rows in _sampled_heads(call, inputs):
        expected = head.formula.output_of(head.tiles(rows), head.normaliser(rows))
        yield Sample("y", head.rows_of(outputs["y"], rows), *expected, call.dtype)


class _Gradients(NamedTuple):
    """Some rows of one head in backward, against some keys."""

    formula: Formula
    grad: Array
    tile: Tile
    normaliser: Normaliser
    weights: Estimate
    row_sums: Estimate
    dlogits: Estimate
    dscores: Estimate


def _gradients(
    head: _Head, grad: Array, y: Array, rows: Sequence[int], picked: Sequence[int] | None
) -> Iterator[_Gradients]:
    formula, normaliser = head.formula, head.normaliser(rows)
    # The saved output may be a small sum of large values, whose rounding another way of summing would not share.
    squares = sum(
        np.square(formula.weights(it, normaliser).value) @ np.square(it.value) for it in head.tiles(rows, picked)
    )
    row_sums = formula.row_sums(grad, Estimate(y, np.abs(y) + np.sqrt(squares)))
    for tile in head.tiles(rows, picked):
        dlogits = formula.logits_gradient(tile, weights := formula.weights(tile, normaliser), grad, row_sums)
        yield _Gradients(
            formula, grad, tile, normaliser, weights, row_sums, dlogits, formula.scores_gradient(tile, dlogits)
        )


def sample_backward(call: Call, grads: Readers, saved: Readers, gradients: Readers) -> Iterator[Sample]:
    if dquery := gradients.get("query"):
        for head, rows in _sampled_heads(call, saved):
            grad, y = (in_range(head.rows_of(it, rows)) for it in (grads["y"], saved["y"]))
            expected = head.formula.sum_of_products(
                (it.dscores, it.tile.key) for it in _gradients(head, grad, y, rows, None)
            )
            yield Sample("the gradient of query", head.rows_of(dquery, rows), *expected, dquery.dtype)
    over = functools.partial(_over_rows, call, grads["y"], saved)
    if "key" in gradients or "value" in gradients:
        yield from _sample_keys(call, over, gradients)
    if dmask := gradients.get("mask"):
        yield _sample_mask(call, over, dmask)
    if dsinks := gradients.get("sinks"):
        last = dsinks.size - 1
        value, scale = _total(
            it.formula.summed(it.formula.sink_gradient(it.tile, it.normaliser, it.row_sums), (0,))
            for it in over(range(call.inputs["query"].shape[0]), [last], None, (0,))
        )
        yield Sample("the gradient of sinks", dsinks.read(last), value[0], scale[0], dsinks.dtype)


def _over_rows(
    call: Call,
    grads: Reader,
    saved: Readers,
    batches: Sequence[int],
    heads: Sequence[int],
    rows: Sequence[int] | None,
    picked: Sequence[int] | None,
    skips_hidden: bool = False,
) -> Iterator[_Gradients]:
    """The gradients of these rows, or of all, a block at a time."""
    for head in (_Head(call, saved, batch, index) for batch in batches for index in heads):
        for span in head.spans() if rows is None else [rows]:
            grad, y = (in_range(head.rows_of(it, span)) for it in (grads, saved["y"]))
            # A kernel may carry a NaN from a row that does not see a key into that key's gradient.
            may_skip = skips_hidden and np.isfinite(grad + y).all()
            if not may_skip or span[-1] == head.queries - 1 or head.may_see(span, picked):
                yield from _gradients(head, grad, y, span, picked)


def _total(terms: Iterable[Estimate]) -> Estimate:
    total = squares = np.zeros(1)
    for value, scale in terms:
        total, squares = total + value, squares + np.square(scale)
    return Estimate(total, np.abs(total) + np.sqrt(squares))


def _sample_keys(call: Call, over: Any, gradients: Readers) -> Iterator[Sample]:
    """Their gradients are sums over all the queries of a group, so only a few keys of one key head are checked."""
    (batch, queries, heads, dim), (_, keys, key_heads, _) = call.inputs["query"].shape, call.inputs["key"].shape
    is_masked = call.options["causal"] or ("mask" in call.inputs and call.inputs["mask"].shape[2] > 1)
    count = min(keys, _LATE_KEYS) if is_masked and queries > 2 * _LATE_KEYS else keys
    picked = tuple(keys - count + it for it in sample_positions(count, 16))
    pairs = (
        it.formula.key_and_value_gradients(it.tile, it.weights, it.dscores, it.grad)
        for it in over([batch - 1], range(heads - heads // key_heads, heads), None, picked, True)
    )
    both = _total(Estimate(*np.concatenate(pair, -1)) for pair in pairs)
    for name, part in ("key", slice(dim)), ("value", slice(dim, None)):
        if gradient := gradients.get(name):
            actual = _head_of(gradient, batch - 1, key_heads - 1, picked)
            yield Sample(f"the gradient of {name}", actual, both.value[:, part], both.scale[:, part], gradient.dtype)


def _sample_mask(call: Call, over: Any, dmask: Reader) -> Sample:
    """Its last row, which is a sum over each axis that the mask broadcasts along."""
    (batch, queries, heads, _), width = call.inputs["query"].shape, dmask.shape[3]
    batches, indices = (
        range(size) if it == 1 else [size - 1] for it, size in zip(dmask.shape, (batch, heads), strict=False)
    )
    picked = None if width == 1 else tuple(sample_positions(width, 64))
    value, scale = _total(
        it.formula.summed(it.dlogits, (0, 1) if picked is None else (0,))
        for it in over(batches, indices, None if dmask.shape[2] == 1 else (queries - 1,), picked)
    )
    actual = Block([dmask.size - width + it for it in picked or [0]], range(1), 1).of(dmask)[:, 0]
    return Sample("the gradient of mask", actual, value[0], scale[0], dmask.dtype)
