"""Attention in float64 NumPy, and the rows and keys of a real call that the guard compares with it."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from normdispatch.dispatch.contract import Call
from normdispatch.dtypes import FLOATS, Array, compute_dtype, round_values, widen
from normdispatch.ops.estimates import Estimate, in_range
from normdispatch.verify.sampling import BLOCK_VALUES, Block, Reader, Readers, Sample, sample_positions, spans
from normdispatch.verify.tolerances import tolerance

# These define dropout's hash, which every backend shares. docs/plugins.md spells it out.
KEY_STEP, MULTIPLIERS = 0x61C88647, (0x21F0AAAD, 0x735A2D97)

_SMALLEST_WEIGHT_OF_NOTE = 1e-12
# Under a causal mask few queries see the late keys, so checking those costs time that is linear in the length.
_LATE_KEYS = 192
_NEGLIGIBLE_EXPONENT = -800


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

    def normaliser(self, tile: Tile) -> Normaliser:
        logits = np.where(tile.keep, self._added(self._scores(tile), tile), -np.inf)
        highest = np.maximum(logits.max(-1, keepdims=True), tile.sink)
        highest = np.where(highest == -np.inf, 0, highest)
        logits -= highest
        total = np.exp(logits, out=logits).sum(-1, keepdims=True) + np.exp(tile.sink - highest)
        return Normaliser(highest, np.where(total == 0, 1, total), self.score_bound(tile))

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
        """Rounding the terms gives errors that add up like a random walk. A long sum may drift by far more."""
        value = left.value @ right
        walk = np.sqrt(np.square(left.scale) @ np.square(right))
        return Estimate(value, np.abs(value) + walk + self._share * (left.scale @ np.abs(right)))

    def output(self, tile: Tile) -> Estimate:
        return self.product(_times(self.weights(tile, self.normaliser(tile)), tile.kept), tile.value)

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


def _head_of(tensor: Reader, batch: int, head: int, rows: range | None = None) -> Array:
    """One head of a [batch, sequence, heads, dim] tensor, which is read in pieces to bound the memory."""
    _, length, heads, dim = tensor.shape
    rows, parts = rows or range(length), []
    for span in spans(len(rows), max(1, 16 * BLOCK_VALUES // (heads * dim))):
        start, stop = ((batch * length + rows.start + it) * heads * dim for it in (span.start, span.stop))
        parts.append(widen(tensor.stored(start, stop).reshape(-1, heads, dim)[:, head].copy()))
    return np.concatenate(parts)


class _Head:
    """One head of one sample of a real call."""

    def __init__(self, call: Call, tensors: Readers, batch: int, head: int) -> None:
        self._options, self._tensors, self.batch, self.index = call.options, tensors, batch, head
        (batches, self.queries, heads, _), (_, self.keys, key_heads, _) = tensors["query"].shape, tensors["key"].shape
        self._shape, self._first_row = (batches, heads, self.queries, self.keys), (batch * heads + head) * self.queries
        wide = compute_dtype(
            *(it.dtype for name, it in call.inputs.items() if name in ("query", "key", "value", "mask"))
        )
        self.formula = Formula(call.options["scale"], call.options["softcap"], wide, precisions(call))
        self._is_real = np.ones(self.keys, bool)
        if padding := tensors.get("padding_mask"):
            self._is_real = Block([batch % padding.shape[0]], range(self.keys), self.keys).of(padding)[0] != 0
        self._query = in_range(self.of(tensors["query"]))
        self._key, self._value = (
            np.where(self._is_real[:, None], in_range(_head_of(tensors[name], batch, head * key_heads // heads)), 0)
            for name in ("key", "value")
        )
        self._ranges = np.zeros((0, self.keys))
        if indices := tensors.get("startend_row_indices"):
            row = batch % indices.shape[0] * indices.shape[1] + head * indices.shape[1] // heads
            width = self.keys * indices.shape[3]
            self._ranges = indices.read(row * width, (row + 1) * width).reshape(self.keys, -1).T
        self._sink = tensors["sinks"].read(head, head + 1)[0] if "sinks" in tensors else -np.inf

    def of(self, tensor: Reader) -> Array:
        return _head_of(tensor, self.batch, self.index)

    def rows_of(self, tensor: Reader, rows: Sequence[int]) -> Array:
        return np.concatenate([_head_of(tensor, self.batch, self.index, range(row, row + 1)) for row in rows])

    def spans(self) -> list[range]:
        return spans(self.queries, max(1, 4 * BLOCK_VALUES // self.keys))

    def may_see(self, rows: Sequence[int], picked: Sequence[int] | None) -> bool:
        """A float mask also hides the keys that it puts further below their row's best than any score makes up."""
        tile = self.tile(rows, picked)
        if tile.addend is None or not tile.keep.any():
            return bool(tile.keep.any())
        whole = self.tile(rows)
        best = np.where(whole.keep, cast(Array, whole.addend), -np.inf).max(-1, keepdims=True)
        is_negligible = tile.addend - best + 2 * self.formula.score_bound(whole) < _NEGLIGIBLE_EXPONENT
        return bool((tile.keep & ~is_negligible).any())

    def tile(self, rows: Sequence[int], picked: Sequence[int] | None = None) -> Tile:
        columns: Any = slice(None) if picked is None else list(picked)
        queries, keys, addend = np.array(rows)[:, None], np.arange(self.keys)[columns], None
        keep = visible(queries, keys, self.keys - self.queries, self._options, list(self._ranges[:, columns]))
        keep = keep & self._is_real[columns]
        if mask := self._tensors.get("mask"):
            block = Block([self._first_row + row for row in rows], range(self.keys), self.keys)
            values = np.broadcast_to(block.of_broadcast(mask, self._shape), (len(rows), self.keys))[:, columns]
            addend, keep = (values, keep) if mask.dtype in FLOATS else (None, keep & (values != 0))
        factors: Array | float = 1.0
        if seed := self._tensors.get("seed"):
            factors = kept(int(seed.stored(0, 1)[0]), self._first_row + queries, keys, self._options["dropout"])
        return Tile(
            self._query[list(rows)], self._key[columns], self._value[columns], addend, keep, factors, self._sink
        )


def _sampled_heads(call: Call, tensors: Readers) -> Iterator[tuple[_Head, list[int]]]:
    batch, queries, heads, _ = call.inputs["query"].shape
    for index in sample_positions(batch * heads, 3):
        yield _Head(call, tensors, *divmod(index, heads)), sample_positions(queries)


def sample_forward(call: Call, inputs: Readers, outputs: Readers) -> Iterator[Sample]:
    for head, rows in _sampled_heads(call, inputs):
        yield Sample("y", head.rows_of(outputs["y"], rows), *head.formula.output(head.tile(rows)), call.dtype)


class _Gradients:
    """Some rows of one head in backward, against all keys or the picked ones."""

    def __init__(self, head: _Head, grad: Array, y: Array, rows: Sequence[int], picked: Sequence[int] | None) -> None:
        formula, whole = head.formula, head.tile(rows)
        self.tile, self.normaliser = whole if picked is None else head.tile(rows, picked), formula.normaliser(whole)
        self.weights = formula.weights(self.tile, self.normaliser)
        # The saved output may be a small sum of large values, whose rounding another way of summing would not share.
        sizes = np.abs(y) + np.sqrt(np.square(self.weights.value) @ np.square(self.tile.value))
        self.row_sums = formula.row_sums(grad, Estimate(y, sizes))
        self.dlogits = formula.logits_gradient(self.tile, self.weights, grad, self.row_sums)
        self.dscores = formula.scores_gradient(self.tile, self.dlogits)


def sample_backward(call: Call, grads: Readers, saved: Readers, gradients: Readers) -> Iterator[Sample]:
    if dquery := gradients.get("query"):
        for head, rows in _sampled_heads(call, saved):
            grad, y = (in_range(head.rows_of(it, rows)) for it in (grads["y"], saved["y"]))
            found = _Gradients(head, grad, y, rows, None)
            expected = head.formula.product(found.dscores, found.tile.key)
            yield Sample("the gradient of query", head.rows_of(dquery, rows), *expected, dquery.dtype)
    over = functools.partial(_over_rows, call, grads["y"], saved)
    if "key" in gradients or "value" in gradients:
        yield from _sample_keys(call, over, gradients)
    if dmask := gradients.get("mask"):
        yield _sample_mask(call, over, dmask)
    if dsinks := gradients.get("sinks"):
        last = dsinks.size - 1
        terms = [
            head.formula.summed(head.formula.sink_gradient(found.tile, found.normaliser, found.row_sums), (0,))
            for head, _, found in over(range(call.inputs["query"].shape[0]), [last], None, [0])
        ]
        value, scale = _total(terms)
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
) -> Iterator[tuple[_Head, Array, _Gradients]]:
    """The gradients of these rows, or of all, a block at a time."""
    for head in (_Head(call, saved, batch, index) for batch in batches for index in heads):
        grad, y = in_range(head.of(grads)), in_range(head.of(saved["y"]))
        # A kernel may carry a NaN from a row that does not see a key into that key's gradient.
        may_skip = skips_hidden and np.isfinite(grad + y).all()
        for span in head.spans() if rows is None else [rows]:
            if not may_skip or span[-1] == head.queries - 1 or head.may_see(span, picked):
                yield head, grad[list(span)], _Gradients(head, grad[list(span)], y[list(span)], span, picked)


def _total(terms: Sequence[Estimate]) -> Estimate:
    values, scales = (np.array(column) for column in zip(*terms, strict=True))
    return Estimate(values.sum(0), np.abs(values.sum(0)) + np.sqrt(np.square(scales).sum(0)))


def _sample_keys(call: Call, over: Any, gradients: Readers) -> Iterator[Sample]:
    """Their gradients are sums over all the queries of a group, so only a few keys of one key head are checked."""
    (batch, queries, heads, _), (_, keys, key_heads, _) = call.inputs["query"].shape, call.inputs["key"].shape
    is_masked = call.options["causal"] or ("mask" in call.inputs and call.inputs["mask"].shape[2] > 1)
    count = min(keys, _LATE_KEYS) if is_masked and queries > 2 * _LATE_KEYS else keys
    picked = [keys - count + it for it in sample_positions(count, 16)]
    terms = [
        head.formula.key_and_value_gradients(found.tile, found.weights, found.dscores, grad)
        for head, grad, found in over([batch - 1], range(heads - heads // key_heads, heads), None, picked, True)
    ]
    for name, parts in zip(("key", "value"), zip(*terms, strict=True), strict=True):
        if gradient := gradients.get(name):
            actual = np.concatenate([_head_of(gradient, batch - 1, key_heads - 1, range(it, it + 1)) for it in picked])
            yield Sample(f"the gradient of {name}", actual, *_total(parts), gradient.dtype)


def _sample_mask(call: Call, over: Any, dmask: Reader) -> Sample:
    """Its last row, which is a sum over each axis that the mask broadcasts along."""
    (batch, queries, heads, _), width = call.inputs["query"].shape, dmask.shape[3]
    batches, indices = (
        range(size) if it == 1 else [size - 1] for it, size in zip(dmask.shape, (batch, heads), strict=False)
    )
    picked = None if width == 1 else sample_positions(width, 64)
    terms = [
        head.formula.summed(found.dlogits, (0, 1) if picked is None else (0,))
        for head, _, found in over(batches, indices, None if dmask.shape[2] == 1 else [queries - 1], picked)
    ]
    actual, (value, scale) = dmask.read(dmask.size - width)[picked or [0]], _total(terms)
    return Sample("the gradient of mask", actual, value[0], scale[0], dmask.dtype)
