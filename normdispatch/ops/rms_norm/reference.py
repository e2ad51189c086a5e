"""The row norms in float64 NumPy over [rows, width], and the parts of a real call that the guard compares with it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from normdispatch.dispatch.contract import Call
from normdispatch.dtypes import Array, round_values
from normdispatch.ops import estimates
from normdispatch.ops.estimates import ColumnSum, Estimate, in_range, magnitude
from normdispatch.verify.sampling import (
    Block,
    Reader,
    Readers,
    Sample,
    all_rows,
    sample_positions,
    sampled_rows,
    some_blocks,
)

_SAMPLED_COLUMNS = 32
_SMALLEST_JUDGED_RMS = 1e-12  # Below this, squares leave float32's range.

# It gives a tensor's values in a block, or None if the call has no such tensor. "h" is the input plus any residual.
Read = Callable[[str, Any], Array | None]


class Rows:
    """Some rows of a call. One may be too wide to hold, so they come in blocks, and their statistics are summed."""

    def __init__(self, read: Read, blocks: Sequence[Any], options: Mapping[str, Any], centred: bool) -> None:
        self._read, self._blocks, self._options, self._centred = read, blocks, options, centred
        self._mean = self._row_mean(lambda block: self._get("h", block)) if centred else np.zeros(1)
        squares = self._row_mean(lambda block: np.square(self._get("h", block) - self._mean))
        self.inverse = 1 / np.sqrt(squares + options["epsilon"])
        self._projections: Array | None = None

    def _row_mean(self, terms: Callable[[Any], Array]) -> Array:
        sums, widths = zip(*((it.sum(-1, keepdims=True), it.shape[-1]) for it in map(terms, self._blocks)), strict=True)
        mean: Array = np.sum(sums, 0) / sum(widths)
        return mean

    def _get(self, name: str, block: Any, default: float = 0.0) -> Array:
        values = self._read(name, block)
        return np.full(1, default) if values is None else values

    def _factor(self, block: Any) -> Array:
        return self._get("weight", block, 1.0) + float(self._options.get("weight_offset", 0.0))

    def _normalised(self, block: Any, round_to: str | None = None) -> Estimate:
        h = self._get("h", block)
        if self._centred:
            return estimates.centred(h, self._mean, self.inverse)
        value = h * self.inverse if round_to is None else round_values(h * self.inverse, round_to)
        return Estimate(value, magnitude(value, round_to))

    def _affine(self, block: Any) -> Estimate:
        n, factor = self._normalised(block, self._options.get("round_to")), self._factor(block)
        bias = self._get("bias", block)
        return Estimate(n.value * factor + bias, n.scale * np.abs(factor) + np.abs(bias))

    def _gated(self, values: Estimate, block: Any) -> Estimate:
        gate = self._read("gate", block)
        return values if gate is None else _product(values, estimates.silu(gate)[0])

    def _grad(self, block: Any) -> Estimate:
        grad = self._get("grad", block)
        return Estimate(grad, np.abs(grad))

    def y(self, block: Any) -> Estimate:
        return self._gated(self._affine(block), block)

    def dgate(self, block: Any) -> Estimate:
        return _product(_product(self._grad(block), self._affine(block)), estimates.silu(self._get("gate", block))[1])

    def dbias_terms(self, block: Any) -> Estimate:
        return self._gated(self._grad(block), block)

    def dweight_terms(self, block: Any) -> Estimate:
        return _product(self.dbias_terms(block), self._normalised(block, self._options.get("round_to")))

    def dx(self, block: Any) -> Estimate:
        def terms(it: Any) -> Array:
            factor = self._factor(it)
            scaled = _product(self.dbias_terms(it), Estimate(factor, np.abs(factor)))
            return np.stack([*scaled, *_product(scaled, self._normalised(it))])

        if self._projections is None:
            self._projections = self._row_mean(terms)
        (scaled, size, _, _), n, total_grad = terms(block), self._normalised(block), self._get("total_grad", block)
        mean, mean_size, along, along_size = self._projections
        value = (scaled - self._centred * mean - n.value * along) * self.inverse
        scale = (size + self._centred * mean_size + n.scale * along_size) * self.inverse
        return Estimate(value + total_grad, scale + np.abs(total_grad))


def _product(first: Estimate, second: Estimate) -> Estimate:
    return Estimate(first.value * second.value, first.scale * second.scale)


class _Picked(NamedTuple):
    """A few columns of a block."""

    block: Block
    offsets: Array

    @staticmethod
    def within(block: Block, columns: Array) -> _Picked:
        return _Picked(
            block, columns[(columns >= block.columns.start) & (columns < block.columns.stop)] - block.columns.start
        )

    def of(self, tensor: Reader) -> Array:
        return self.block.of(tensor)[:, self.offsets]

    def of_vector(self, tensor: Reader) -> Array:
        values: Array = self.block.of_vector(tensor)[self.offsets]
        return values


def _rows_of(call: Call, tensors: Readers, blocks: Sequence[Block], centred: bool) -> Rows:
    def read(name: str, block: Block) -> Array | None:
        if name == "h":
            return in_range(_input(call, tensors, block))
        if name not in tensors:
            return None
        return in_range(block.of_vector(tensors[name]) if name in ("weight", "bias") else block.of(tensors[name]))

    offset = in_range(np.asarray(call.options.get("weight_offset", 0.0)))
    rows = Rows(read, blocks, {**call.options, "weight_offset": offset}, centred)
    rows.inverse = np.where(rows.inverse < 1 / _SMALLEST_JUDGED_RMS, rows.inverse, np.nan)
    return rows


def _input(call: Call, tensors: Readers, block: Block) -> Array:
    h = block.of(tensors.get("total") or tensors["x"])
    return round_values(h + block.of(tensors["residual"]), call.outputs["total"].dtype) if "residual" in tensors else h


def _extent(call: Call) -> tuple[int, int]:
    x = call.inputs["x"]
    return x.size // x.shape[-1], x.shape[-1]


def sample_forward(call: Call, inputs: Readers, outputs: Readers, centred: bool = False) -> Iterator[Sample]:
    blocks = sampled_rows(*_extent(call))
    rows = _rows_of(call, inputs, blocks, centred)
    for block in some_blocks(blocks):
        if "total" in outputs:
            h = _input(call, inputs, block)
            yield Sample("the sum", block.of(outputs["total"]), h, np.abs(h), outputs["total"].dtype)
        yield Sample("y", block.of(outputs["y"]), *rows.y(block), outputs["y"].dtype)


def sample_backward(
    call: Call, grads: Readers, saved: Readers, gradients: Readers, centred: bool = False
) -> Iterator[Sample]:
    tensors = {**saved, "grad": grads["y"], **({"total_grad": grads["total"]} if "total" in grads else {})}
    blocks = sampled_rows(*_extent(call))
    rows = _rows_of(call, tensors, blocks, centred)
    for name, estimate in {"x": rows.dx, "residual": rows.dx, "gate": rows.dgate}.items():
        for block in some_blocks(blocks) if name in gradients else ():
            yield Sample(f"the gradient of {name}", block.of(gradients[name]), *estimate(block), gradients[name].dtype)

    # The parameters' gradients are sums over all rows, so only a few of their columns are checked.
    columns = np.array(sample_positions(_extent(call)[1], _SAMPLED_COLUMNS))
    sums = {name: ColumnSum(len(columns)) for name in ("weight", "bias") if name in gradients}
    for blocks in all_rows(*_extent(call)) if sums else ():
        rows = _rows_of(call, tensors, blocks, centred)
        parts = [part for block in blocks if len((part := _Picked.within(block, columns)).offsets)]
        for name, total in sums.items():
            terms = map(rows.dweight_terms if name == "weight" else rows.dbias_terms, parts)
            total.add(*(np.concatenate(arrays, 1) for arrays in zip(*terms, strict=True)))
    for name, total in sums.items():
        actual = Block(columns.tolist(), range(1), 1).of(gradients[name])[:, 0]
        yield Sample(f"the gradient of {name}", actual, *total.estimate(), gradients[name].dtype)
