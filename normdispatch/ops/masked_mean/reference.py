"""masked_mean in float64 NumPy. A mean depends on every value, so the guard reads them all, a block at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from normdispatch.dispatch.contract import Call
from normdispatch.dtypes import Array
from normdispatch.ops.estimates import ColumnSum, Estimate, in_range
from normdispatch.verify.sampling import Block, Reader, Readers, Sample, sample_positions, source_rows, spans

_SAMPLED_ELEMENTS = 32


def forward(blocks: Iterable[tuple[Array, Array]]) -> Estimate:
    """Each block is (values, keep), of one shape."""
    total, count = ColumnSum(1), 0
    for values, keep in blocks:
        total.add(values[keep][:, None])
        count += int(keep.sum())
    value, scale = total.estimate()
    return Estimate(value / max(count, 1), scale / max(count, 1))


def backward(grad: Array, keep: Array, count: int) -> Estimate:
    gradient = np.where(keep, grad / max(count, 1), 0)
    return Estimate(gradient, np.abs(gradient))


def sample_forward(call: Call, inputs: Readers, outputs: Readers) -> Iterator[Sample]:
    values, mask = inputs["values"], inputs["mask"]
    blocks = ((in_range(values.read(it.start, it.stop)), _keep(call, mask, it)) for it in spans(values.size))
    yield Sample("the mean", outputs["y"].read(), *forward(blocks), call.dtype)


def sample_backward(call: Call, grads: Readers, saved: Readers, gradients: Readers) -> Iterator[Sample]:
    size, mask = call.inputs["values"].size, saved["mask"]
    kept = sum(np.count_nonzero(mask.read(it.start, it.stop)) for it in spans(mask.size))
    picked = sample_positions(size, _SAMPLED_ELEMENTS)
    keep = np.concatenate([_keep(call, mask, range(index, index + 1)) for index in picked])
    expected = backward(grads["y"].read(), keep, int(kept) * (size // mask.size))
    yield Sample(
        "the gradient of values", Block(picked, range(1), 1).of(gradients["values"])[:, 0], *expected, call.dtype
    )


def _keep(call: Call, mask: Reader, elements: range) -> Array:
    sources = source_rows(np.arange(elements.start, elements.stop), (*call.inputs["values"].shape, 1), (*mask.shape, 1))
    # Where a broadcast starts over, the two ends of the mask are needed and not all that lies between them.
    keep = np.empty(len(sources), bool)
    for index in np.unique(sources // len(elements)):
        start, inside = int(index) * len(elements), sources // len(elements) == index
        keep[inside] = mask.read(start, min(start + len(elements), mask.size))[sources[inside] - start] != 0
    return keep
