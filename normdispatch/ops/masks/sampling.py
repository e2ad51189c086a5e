"""The parts of a real mask_add or masked_softmax call that the guard compares with the reference."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from normdispatch.dispatch.contract import Call
from normdispatch.dispatch.dtypes import FLOATS, Array, compute_dtype
from normdispatch.dispatch.guard import Sample, sample_positions
from normdispatch.dispatch.op import Tensors
from normdispatch.dispatch.tensors import pick_rows, read_rows, row_blocks
from normdispatch.dispatch.tolerances import tolerance
from normdispatch.ops.broadcasting import broadcast_rows, source_rows
from normdispatch.ops.estimates import ColumnSum, Estimate, in_range
from normdispatch.ops.masks import reference


class _Rows:
    """Some rows of the scores, seen as [rows, keys]: by default a sample, or else a range."""

    def __init__(self, call: Call, span: tuple[int, int] | None = None) -> None:
        self.call, self.span = call, span
        self.shape = call.inputs["scores"].shape
        self.keys = self.shape[-1]
        self.count = call.inputs["scores"].size // self.keys
        self.indices = sample_positions(self.count) if span is None else list(range(*span))

    def of(self, tensors: Tensors, name: str) -> Array:
        if self.span is None:
            return pick_rows(tensors[name], self.keys, self.indices)
        return read_rows(tensors[name], self.keys, *self.span)

    def _mask(self, tensors: Tensors, name: str) -> Array:
        shape = self.call.inputs[name].shape
        shape = (shape[0], *[1] * (len(self.shape) - 2), shape[-1]) if name == "padding_mask" else shape
        return broadcast_rows(tensors[name], shape, self.indices, self.shape)

    def addend(self, tensors: Tensors) -> Array:
        is_additive = "mask" in tensors and self.call.inputs["mask"].dtype in FLOATS
        return self._mask(tensors, "mask") if is_additive else np.zeros(1)

    def keep(self, tensors: Tensors) -> Array:
        keep = np.ones((len(self.indices), self.keys), bool)
        if "select_mask" in self.call.features:
            keep &= self._mask(tensors, "mask") != 0
        if "padding_mask" in tensors:
            keep &= self._mask(tensors, "padding_mask") != 0
        if self.call.options["causal"]:
            keep &= reference.causal_keep(np.array(self.indices) % self.shape[-2], *self.shape[-2:])
        return keep


def mask_add_forward(call: Call, inputs: Tensors, outputs: Tensors) -> Iterator[Sample]:
    rows = _Rows(call)
    y = reference.mask_add(rows.of(inputs, "scores"), rows.addend(inputs), rows.keep(inputs), call.dtype)
    yield Sample("y", rows.of(outputs, "y"), *y, call.dtype)


def mask_add_backward(call: Call, grads: Tensors, saved: Tensors, gradients: Tensors) -> Iterator[Sample]:
    def logits_gradient(rows: _Rows) -> Estimate:
        return reference.mask_add_gradient(in_range(rows.of(grads, "y")), rows.keep(saved))

    return _sample_gradients(call, gradients, logits_gradient, 1.0)


def softmax_forward(call: Call, inputs: Tensors, outputs: Tensors) -> Iterator[Sample]:
    rows = _Rows(call)
    wide = compute_dtype(*(spec.dtype for name, spec in call.inputs.items() if name != "padding_mask"))
    arguments = rows.of(inputs, "scores"), rows.addend(inputs), rows.keep(inputs), call.options["scale"], wide
    y, fused = (reference.softmax(reference.logits(*arguments, fused)) for fused in (False, True))
    # A kernel that multiplies and adds in one step is sound too, though beside a large mask it rounds otherwise.
    leeway = np.abs(fused.value - y.value) / tolerance(wide).guard
    # In a row that holds NaN or +inf, a fused kernel gives NaN at the hidden positions too.
    expected = np.where(np.isnan(y.value).any(-1, keepdims=True), np.nan, y.value)
    yield Sample("y", rows.of(outputs, "y"), expected, y.scale + leeway, call.dtype)


def softmax_backward(call: Call, grads: Tensors, saved: Tensors, gradients: Tensors) -> Iterator[Sample]:
    def logits_gradient(rows: _Rows) -> Estimate:
        return reference.logits_gradient(in_range(rows.of(grads, "y")), rows.of(saved, "y"))

    return _sample_gradients(call, gradients, logits_gradient, call.options["scale"])


def _sample_gradients(
    call: Call, gradients: Tensors, logits_gradient: Callable[[_Rows], Estimate], scale: float
) -> Iterator[Sample]:
    rows = _Rows(call)
    if "scores" in gradients:
        value, size = logits_gradient(rows)
        yield Sample(
            "the gradient of scores", rows.of(gradients, "scores"), value * scale, size * abs(scale), call.dtype
        )
    if "mask" not in gradients:
        return

    mask = call.inputs["mask"]
    width = mask.shape[-1]
    sums = {row: ColumnSum(width) for row in sample_positions(mask.size // width, 3)}
    for span in row_blocks(rows.count, rows.keys):
        targets = source_rows(np.arange(*span), rows.shape, mask.shape)
        if np.isin(targets, list(sums)).any():
            value, size = logits_gradient(_Rows(call, span))
            for row, total in sums.items():
                total.add(value[targets == row].reshape(-1, width), size[targets == row].reshape(-1, width))
    expected, size = map(np.stack, zip(*(total.estimate() for total in sums.values()), strict=True))
    yield Sample("the gradient of mask", pick_rows(gradients["mask"], width, list(sums)), expected, size, mask.dtype)
