"""The parts of a real RMSNorm call that the guard compares with the reference."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from normdispatch.dispatch.contract import Call
from normdispatch.dispatch.dtypes import Array
from normdispatch.dispatch.guard import Sample, sample_positions
from normdispatch.dispatch.op import Tensors
from normdispatch.dispatch.paddle_private import tensor_dtype
from normdispatch.dispatch.tensors import pick_rows, read_rows, row_blocks
from normdispatch.ops.estimates import ColumnSum, in_range
from normdispatch.ops.rms_norm import reference

_SAMPLED_COLUMNS = 32

# Below this, squares leave float32's range.
_SMALLEST_JUDGED_RMS = 1e-12


class _Rows:
    def __init__(self, call: Call) -> None:
        self.width = call.inputs["x"].shape[-1]
        self.count = call.inputs["x"].size // self.width
        self.picked = sample_positions(self.count)
        self.epsilon: float = call.options["epsilon"]
        self.round_to: str | None = call.options["round_to"]
        self._offset: float = call.options["weight_offset"]

    def of(self, tensors: Tensors, name: str) -> Array:
        return pick_rows(tensors[name], self.width, self.picked) if name in tensors else np.zeros(1)

    def vector(self, tensors: Tensors, name: str, default: float) -> Array:
        return in_range(read_rows(tensors[name], self.width, 0, 1)) if name in tensors else np.full(1, default)

    def factor(self, tensors: Tensors) -> Array:
        return self.vector(tensors, "weight", 1.0) + self._offset

    def judged(self, h: Array) -> Array:
        is_judged = reference.inverse_rms(h, self.epsilon) < 1 / _SMALLEST_JUDGED_RMS
        return np.where(is_judged, in_range(h), np.nan)


def sample_forward(call: Call, inputs: Tensors, outputs: Tensors) -> Iterator[Sample]:
    rows = _Rows(call)
    h = rows.of(inputs, "x")
    if "residual" in inputs:
        dtype = call.outputs["total"].dtype
        total = reference.add(h, rows.of(inputs, "residual"), dtype)
        yield Sample("the sum", rows.of(outputs, "total"), *total, dtype)
        h = total.value
    bias = rows.vector(inputs, "bias", 0.0)
    y = reference.forward(rows.judged(h), rows.factor(inputs), bias, rows.epsilon, rows.round_to)
    yield Sample("y", rows.of(outputs, "y"), *y, call.outputs["y"].dtype)


def sample_backward(call: Call, grads: Tensors, saved: Tensors, gradients: Tensors) -> Iterator[Sample]:
    rows = _Rows(call)
    source = "total" if "total" in saved else "x"
    for name in ("x", "residual"):
        if name in gradients:
            grad, h = in_range(rows.of(grads, "y")), rows.judged(rows.of(saved, source))
            dx = reference.input_gradient(grad, h, rows.factor(saved), rows.of(grads, "total"), rows.epsilon)
            yield Sample(f"the gradient of {name}", rows.of(gradients, name), *dx, tensor_dtype(gradients[name]))

    columns = sample_positions(rows.width, _SAMPLED_COLUMNS)
    sums = {name: ColumnSum(len(columns)) for name in ("weight", "bias") if name in gradients}
    for start, stop in row_blocks(rows.count if sums else 0, rows.width):
        grad = in_range(read_rows(grads["y"], rows.width, start, stop)[:, columns])
        if "weight" in sums:
            h = rows.judged(read_rows(saved[source], rows.width, start, stop))
            normalised = h[:, columns] * reference.inverse_rms(h, rows.epsilon)
            reference.add_weight_gradient(sums["weight"], grad, normalised, rows.round_to)
        if "bias" in sums:
            sums["bias"].add(grad)
    for name, total in sums.items():
        actual = read_rows(gradients[name], rows.width, 0, 1)[0, columns]
        yield Sample(f"the gradient of {name}", actual, *total.estimate(), call.inputs[name].dtype)
