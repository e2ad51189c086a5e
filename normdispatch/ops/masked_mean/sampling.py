"""What the guard compares with the reference. A mean depends on every value, so it reads them all."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from paddle import Tensor

from normdispatch.dispatch.contract import Call
from normdispatch.dispatch.dtypes import Array
from normdispatch.dispatch.guard import Sample, sample_positions
from normdispatch.dispatch.op import Tensors
from normdispatch.dispatch.tensors import pick_rows, read_rows, row_blocks
from normdispatch.ops.broadcasting import source_rows
from normdispatch.ops.estimates import in_range
from normdispatch.ops.masked_mean import reference

_SAMPLED_ELEMENTS = 32


def sample_forward(call: Call, inputs: Tensors, outputs: Tensors) -> Iterator[Sample]:
    blocks = (
        (in_range(read_rows(inputs["values"], 1, *span)[:, 0]), _keep(call, inputs["mask"], np.arange(*span)))
        for span in row_blocks(call.inputs["values"].size, 1)
    )
    yield Sample("the mean", read_rows(outputs["y"], 1, 0, 1)[0], *reference.forward(blocks), call.dtype)


def sample_backward(call: Call, grads: Tensors, saved: Tensors, gradients: Tensors) -> Iterator[Sample]:
    size, mask = call.inputs["values"].size, saved["mask"]
    count = sum(int(_keep(call, mask, np.arange(*span)).sum()) for span in row_blocks(size, 1))
    picked = sample_positions(size, _SAMPLED_ELEMENTS)
    expected = reference.backward(read_rows(grads["y"], 1, 0, 1)[0], _keep(call, mask, np.array(picked)), count)
    yield Sample("the gradient of values", pick_rows(gradients["values"], 1, picked)[:, 0], *expected, call.dtype)


def _keep(call: Call, mask: Tensor, elements: Array) -> Array:
    sources = source_rows(elements, (*call.inputs["values"].shape, 1), (*call.inputs["mask"].shape, 1))
    first = int(sources.min())
    keep: Array = read_rows(mask, 1, first, int(sources.max()) + 1)[sources - first, 0] != 0
    return keep
