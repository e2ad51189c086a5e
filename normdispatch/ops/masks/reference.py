"""The mask ops in float64 NumPy over [rows, keys], and the parts of a real call that the guard compares with it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from normdispatch.dispatch.contract import Call
from normdispatch.dtypes import FLOATS, LARGEST, Array, compute_dtype, round_values
from normdispatch.ops.estimates import ColumnSum, Estimate, in_range
from normdispatch.verify.sampling import (
    Block,
    Readers,
    Sample,
    all_rows,
    sample_positions,
    sampled_rows,
    some_blocks,
    source_rows,
)
from normdispatch.verify.tolerances import tolerance

# Paddle's softmax gives 1e-28 for anything smaller, and nobody needs such weights to six digits.
_SMALLEST_WEIGHT_OF_NOTE = 1e-12


def mask_add(scores: Array, addend: Array, keep: Array, dtype: str) -> Estimate:
    lowest = -LARGEST[dtype]
    total = np.where(keep, np.maximum(scores + addend, lowest), lowest)
    return Estimate(total, np.where(total == lowest, 0, np.abs(total)))


def mask_add_gradient(grad: Array, keep: Array) -> Estimate:
    kept = np.where(keep, grad, 0)
    return Estimate(kept, np.abs(kept))


def logits(scores: Array, addend: Array, keep: Array, scale: float, dtype: str, fused: bool = False) -> Array:
    """They are rounded as `dtype` adds them, since under a mask of -1e9, float32 keeps nothing of the scores."""
    scaled = scores * round_values(np.array(scale), dtype)
    return np.where(keep, round_values((scaled if fused else round_values(scaled, dtype)) + addend, dtype), -np.inf)


def softmax(logits: Array, whole_rows: Iterable[Array] | None = None) -> Estimate:
    """`whole_rows` has all the blocks of the rows, if `logits` is only one of them."""
    highest, total = np.full(1, -np.inf), np.zeros(1)
    for block in [logits] if whole_rows is None else whole_rows:
        before, highest = highest, np.maximum(highest, block.max(-1, keepdims=True))
        total = total * _power(before, highest) + _power(block, highest).sum(-1, keepdims=True)
    hidden = logits == -np.inf
    weights = np.where(hidden, 0, _power(logits, highest) / total)
    # An exponent's rounding error grows with its size, and becomes a relative error of the power.
    return Estimate(weights, np.where(hidden, 0, weights * (1 - (logits - highest) / 8) + _SMALLEST_WEIGHT_OF_NOTE))


def _power(logits: Array, highest: Array) -> Array:
    return np.asarray(np.where(logits == -np.inf, 0, np.exp(logits - highest)))


def logits_gradient(grad: Array, weights: Array, row_sums: Array | None = None) -> Estimate:
    """`row_sums` are the `_row_sums` of the whole rows, if these are only a block of them."""
    unused, (total, size) = weights == 0, _row_sums(grad, weights) if row_sums is None else row_sums
    products = np.where(unused, 0, grad * weights)
    return Estimate(
        np.where(unused, 0, products - weights * total), np.where(unused, 0, abs(products) + weights * size)
    )


def _row_sums(grad: Array, weights: Array) -> Array:
    products = np.where(weights == 0, 0, grad * weights)
    sums: Array = np.stack([products, np.abs(products)]).sum(-1, keepdims=True)
    return sums


def _masks(call: Call, tensors: Readers, block: Block) -> tuple[Array, Array]:
    """What is added to a block of the scores, and where it is kept."""
    shape = call.inputs["scores"].shape
    addend, keep = np.zeros(1), np.ones((len(block.rows), len(block.columns)), bool)
    if "mask" in tensors and tensors["mask"].dtype in FLOATS:
        addend = block.of_broadcast(tensors["mask"], shape)
    elif "mask" in tensors:
        keep &= block.of_broadcast(tensors["mask"], shape) != 0
    if padding := tensors.get("padding_mask"):
        keep &= block.of_broadcast(padding, shape, (padding.shape[0], *[1] * (len(shape) - 2), shape[-1])) != 0
    if call.options["causal"]:  # The last query sees the last key.
        queries = np.array(block.rows)[:, None] % shape[-2]
        keep &= np.arange(block.columns.start, block.columns.stop) <= queries + shape[-1] - shape[-2]
    return addend, keep


def _extent(call: Call) -> tuple[int, int]:
    scores = call.inputs["scores"]
    return scores.size // scores.shape[-1], scores.shape[-1]


def sample_mask_add(call: Call, inputs: Readers, outputs: Readers) -> Iterator[Sample]:
    for block in some_blocks(sampled_rows(*_extent(call))):
        y = mask_add(block.of(inputs["scores"]), *_masks(call, inputs, block), call.dtype)
        yield Sample("y", block.of(outputs["y"]), *y, call.dtype)


def sample_softmax(call: Call, inputs: Readers, outputs: Readers) -> Iterator[Sample]:
    blocks = sampled_rows(*_extent(call))
    wide = compute_dtype(*(spec.dtype for name, spec in call.inputs.items() if name != "padding_mask"))

    def weights(block: Block, fused: bool) -> Estimate:
        def logits_of(it: Block) -> Array:
            return logits(it.of(inputs["scores"]), *_masks(call, inputs, it), call.options["scale"], wide, fused)

        return softmax(logits_of(block), map(logits_of, blocks) if len(blocks) > 1 else None)

    for block in some_blocks(blocks):
        y = weights(block, fused=False)
        # A kernel that multiplies and adds in one step is sound too, though beside a large mask it rounds otherwise.
        leeway = np.abs(weights(block, fused=True).value - y.value) / tolerance(wide).guard
        # In a row that holds NaN or +inf, a fused kernel gives NaN at the hidden positions too.
        expected = np.where(np.isnan(y.value).any(-1, keepdims=True), np.nan, y.value)
        yield Sample("y", block.of(outputs["y"]), expected, y.scale + leeway, call.dtype)


# Given all the blocks of some rows, it gives the function from one of them to the gradient of its logits.
_Gradient = Callable[[Sequence[Block]], Callable[[Block], Estimate]]


def sample_mask_add_backward(call: Call, grads: Readers, saved: Readers, gradients: Readers) -> Iterator[Sample]:
    def gradient(block: Block) -> Estimate:
        return mask_add_gradient(in_range(block.of(grads["y"])), _masks(call, saved, block)[1])

    return _sample_gradients(call, gradients, lambda blocks: gradient, 1.0)


def sample_softmax_backward(call: Call, grads: Readers, saved: Readers, gradients: Readers) -> Iterator[Sample]:
    def operands(block: Block) -> tuple[Array, Array]:
        return in_range(block.of(grads["y"])), block.of(saved["y"])

    def gradient_in(blocks: Sequence[Block]) -> Callable[[Block], Estimate]:
        row_sums = np.sum([_row_sums(*operands(block)) for block in blocks], 0) if len(blocks) > 1 else None
        return lambda block: logits_gradient(*operands(block), row_sums)

    return _sample_gradients(call, gradients, gradient_in, call.options["scale"])


def _sample_gradients(call: Call, gradients: Readers, gradient_in: _Gradient, scale: float) -> Iterator[Sample]:
    if dscores := gradients.get("scores"):
        gradient = gradient_in(blocks := sampled_rows(*_extent(call)))
        for block in some_blocks(blocks):
            value, size = gradient(block)
            yield Sample("the gradient of scores", block.of(dscores), value * scale, size * abs(scale), call.dtype)
    if not (dmask := gradients.get("mask")):
        return

    width = dmask.shape[-1]
    picked = sample_positions(dmask.size // width, 3)
    sums: dict[tuple[int, range], ColumnSum] = {}
    for blocks in all_rows(*_extent(call)):
        targets = source_rows(blocks[0].rows, call.inputs["scores"].shape, dmask.shape)
        if rows := [row for row in picked if row in targets]:
            gradient = gradient_in(blocks)
            for block in blocks if width == 1 else some_blocks(blocks):
                columns, estimate = range(1) if width == 1 else block.columns, gradient(block)
                for row in rows:
                    total = sums.setdefault((row, columns), ColumnSum(len(columns)))
                    total.add(*(part[targets == row].reshape(-1, len(columns)) for part in estimate))
    for (row, columns), total in sums.items():
        yield Sample("the gradient of mask", Block([row], columns, width).of(dmask)[0], *total.estimate(), dmask.dtype)
