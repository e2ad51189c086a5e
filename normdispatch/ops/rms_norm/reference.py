"""RMSNorm in float64 NumPy over [rows, width], and the parts of a real call that the guard compares with it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from normdispatch.dispatch.contract import Call
from normdispatch.dispatch.sampling import Block, Readers, Sample, all_rows, sample_positions, sampled_rows, some_blocks
from normdispatch.dtypes import Array, round_values
from normdispatch.ops.estimates import ColumnSum, Estimate, in_range, magnitude

_SAMPLED_COLUMNS = 32
_SMALLEST_JUDGED_RMS = 1e-12  # Below this, squares leave float32's range.


def inverse_rms(h: Array, epsilon: float) -> Array:
    result: Array = 1 / np.sqrt(np.mean(h * h, axis=-1, keepdims=True) + epsilon)
    return result


def add(x: Array, residual: Array, dtype: str) -> Estimate:
    total = round_values(x + residual, dtype)
    return Estimate(total, np.abs(total))


def forward(normalised: Array, factor: Array, bias: Array, round_to: str | None) -> Estimate:
    normalised = _rounded(normalised, round_to)
    return Estimate(normalised * factor + bias, magnitude(normalised, round_to) * np.abs(factor) + np.abs(bias))


def input_gradient(
    scaled: Array, normalised: Array, inverse: Array, total_grad: Array, projection: Estimate | None = None
) -> Estimate:
    """`scaled` is the gradient times the weight. `projection` is the mean of scaled * normalised over whole rows."""
    products = scaled * normalised
    mean, size = projection or (products.mean(-1, keepdims=True), np.abs(products).mean(-1, keepdims=True))
    value, scale = (scaled - normalised * mean) * inverse, (np.abs(scaled) + np.abs(normalised) * size) * inverse
    return Estimate(value + total_grad, scale + np.abs(total_grad))


def add_weight_gradient(total: ColumnSum, grad: Array, normalised: Array, round_to: str | None) -> None:
    normalised = _rounded(normalised, round_to)
    total.add(grad * normalised, np.abs(grad) * magnitude(normalised, round_to))


def _rounded(values: Array, dtype: str | None) -> Array:
    return values if dtype is None else round_values(values, dtype)


class _Rows:
    """A call's tensors as [rows, width]. A row may be too wide to hold, so its statistics are summed over blocks."""

    def __init__(self, call: Call, tensors: Readers) -> None:
        self._call, self._tensors = call, tensors
        self.width = call.inputs["x"].shape[-1]
        self.count = call.inputs["x"].size // self.width

    def h(self, block: Block) -> Array:
        h = block.of(self._tensors.get("total") or self._tensors["x"])
        if "residual" in self._tensors:
            return add(h, block.of(self._tensors["residual"]), self._call.outputs["total"].dtype).value
        return h

    def inverse_rms(self, blocks: Sequence[Block]) -> Array:
        squares = sum(np.square(in_range(self.h(block))).sum(-1, keepdims=True) for block in blocks)
        rms = np.sqrt(squares / self.width + self._call.options["epsilon"])
        return np.where(rms > _SMALLEST_JUDGED_RMS, 1 / rms, np.nan)

    def vector(self, block: Block, name: str, default: float) -> Array:
        return in_range(block.of_vector(self._tensors[name])) if name in self._tensors else np.full(1, default)

    def factor(self, block: Block) -> Array:
        return self.vector(block, "weight", 1.0) + float(self._call.options["weight_offset"])


def sample_forward(call: Call, inputs: Readers, outputs: Readers) -> Iterator[Sample]:
    rows = _Rows(call, inputs)
    blocks = sampled_rows(rows.count, rows.width)
    inverse = rows.inverse_rms(blocks)
    for block in some_blocks(blocks):
        h = rows.h(block)
        if "total" in outputs:
            yield Sample("the sum", block.of(outputs["total"]), h, np.abs(h), outputs["total"].dtype)
        y = forward(h * inverse, rows.factor(block), rows.vector(block, "bias", 0.0), call.options["round_to"])
        yield Sample("y", block.of(outputs["y"]), *y, outputs["y"].dtype)


def sample_backward(call: Call, grads: Readers, saved: Readers, gradients: Readers) -> Iterator[Sample]:
    rows = _Rows(call, saved)
    if names := [name for name in ("x", "residual") if name in gradients]:
        for block, dx in _sampled_input_gradients(rows, grads):
            for name in names:
                yield Sample(f"the gradient of {name}", block.of(gradients[name]), *dx, gradients[name].dtype)

    columns = np.array(sample_positions(rows.width, _SAMPLED_COLUMNS))

    def picked(values: Iterator[Array], blocks: Sequence[Block]) -> Array:
        inside = (
            columns[(columns >= it.columns.start) & (columns < it.columns.stop)] - it.columns.start for it in blocks
        )
        return np.concatenate([part[:, chosen] for part, chosen in zip(values, inside, strict=True)], 1)

    sums = {name: ColumnSum(len(columns)) for name in ("weight", "bias") if name in gradients}
    for blocks in all_rows(rows.count if sums else 0, rows.width):
        grad = in_range(picked((block.of(grads["y"]) for block in blocks), blocks))
        if "weight" in sums:
            normalised = picked(map(rows.h, blocks), blocks) * rows.inverse_rms(blocks)
            add_weight_gradient(sums["weight"], grad, normalised, call.options["round_to"])
        if "bias" in sums:
            sums["bias"].add(grad)
    for name, total in sums.items():
        actual = Block(columns.tolist(), range(1), 1).of(gradients[name])[:, 0]
        yield Sample(f"the gradient of {name}", actual, *total.estimate(), gradients[name].dtype)


def _sampled_input_gradients(rows: _Rows, grads: Readers) -> Iterator[tuple[Block, Estimate]]:
    blocks = sampled_rows(rows.count, rows.width)
    inverse, sums = rows.inverse_rms(blocks), np.zeros((2, len(blocks[0].rows), 1))

    def operands(block: Block) -> tuple[Array, Array]:
        return in_range(block.of(grads["y"])) * rows.factor(block), rows.h(block) * inverse

    for block in blocks:
        products = np.multiply(*operands(block))
        sums += np.stack([products, np.abs(products)]).sum(-1, keepdims=True)
    for block in some_blocks(blocks):
        total_grad = block.of(grads["total"]) if "total" in grads else np.zeros(1)
        yield block, input_gradient(*operands(block), inverse, total_grad, Estimate(*(sums / rows.width)))
