"""The parts of a real batch norm step that the guard compares with the reference."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
from paddle import Tensor

from normdispatch.dispatch.contract import Call
from normdispatch.dispatch.dtypes import Array
from normdispatch.dispatch.guard import Sample, sample_positions
from normdispatch.dispatch.op import Tensors
from normdispatch.dispatch.paddle_private import tensor_dtype
from normdispatch.dispatch.tensors import read_rows, row_blocks
from normdispatch.ops.batch_norm import reference
from normdispatch.ops.estimates import Estimate, in_range

_SAMPLED_CHANNELS = 16
_ELEMENTS_PER_RUN = 256


def _vector(tensors: Tensors, name: str, channels: Array | slice, default: float = 0.0) -> Array:
    if name not in tensors:
        return np.full(1, default)
    return read_rows(tensors[name], 1, 0, tensors[name].shape[0])[channels, 0]


class _Layout:
    """x as [outer, channels, inner]."""

    def __init__(self, call: Call) -> None:
        shape = call.inputs["x"].shape
        axis = len(shape) - 1 if call.options["channels_last"] else 1
        self.outer, self.channels, self.inner = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
        self.epsilon: float = call.options.get("epsilon", 0.0)

    def normalised(self, x: Array, inputs: Tensors, channels: Array) -> Estimate:
        mean, variance = (in_range(_vector(inputs, name, channels)) for name in ("mean", "variance"))
        return reference.normalised(in_range(x), mean, variance, self.epsilon)


class _Columns(_Layout):
    """All the values of a few channels, for a step that sums over them."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self.picked = np.array(sample_positions(self.channels, _SAMPLED_CHANNELS))

    def blocks(self, tensor: Tensor) -> Iterator[Array]:
        width = self.channels * self.inner
        for span in row_blocks(self.outer, width):
            block = read_rows(tensor, width, *span).reshape(-1, self.channels, self.inner)[:, self.picked]
            yield in_range(block.transpose(0, 2, 1).reshape(-1, len(self.picked)))

    def samples(self, call: Call, outputs: Tensors, estimates: tuple[Estimate, ...]) -> Iterator[Sample]:
        for (name, spec), estimate in zip(call.outputs.items(), estimates, strict=True):
            yield Sample(name, _vector(outputs, name, self.picked), *estimate, spec.dtype)


class _Runs(_Layout):
    """A few runs of consecutive elements, the first and the last included, for an elementwise step."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        size = call.inputs["x"].size
        self._length = min(size, _ELEMENTS_PER_RUN)
        self._starts = sample_positions(size - self._length + 1)
        self.channel = np.add.outer(self._starts, np.arange(self._length)).ravel() // self.inner % self.channels

    def of(self, tensor: Tensor) -> Array:
        return np.concatenate([read_rows(tensor, 1, start, start + self._length)[:, 0] for start in self._starts])

    def vector(self, tensors: Tensors, name: str, default: float = 0.0) -> Array:
        return in_range(_vector(tensors, name, self.channel, default))


def moments(call: Call, inputs: Tensors, outputs: Tensors) -> Iterator[Sample]:
    columns = _Columns(call)
    yield from columns.samples(call, outputs, reference.moments(columns.blocks(inputs["x"])))


def normalise(call: Call, inputs: Tensors, outputs: Tensors) -> Iterator[Sample]:
    runs = _Runs(call)
    n = runs.normalised(runs.of(inputs["x"]), inputs, runs.channel)
    y = reference.normalise(n, runs.vector(inputs, "weight", 1.0), runs.vector(inputs, "bias"))
    yield Sample("y", runs.of(outputs["y"]), *y, call.dtype)


def sums(call: Call, inputs: Tensors, outputs: Tensors) -> Iterator[Sample]:
    columns = _Columns(call)
    normalised = (columns.normalised(x, inputs, columns.picked) for x in columns.blocks(inputs["x"]))
    blocks = zip(normalised, columns.blocks(inputs["grad"]), strict=True)
    yield from columns.samples(call, outputs, reference.sums(blocks, len(columns.picked)))


def input_gradient(call: Call, inputs: Tensors, outputs: Tensors) -> Iterator[Sample]:
    runs = _Runs(call)
    n = runs.normalised(runs.of(inputs["x"]), inputs, runs.channel)
    factor = runs.vector(inputs, "weight", 1.0) / np.sqrt(runs.vector(inputs, "variance") + runs.epsilon)
    means = (runs.vector(inputs, name) / call.options["count"] for name in ("dweight", "dbias"))
    dx = reference.input_gradient(n, in_range(runs.of(inputs["grad"])), factor, *means)
    yield Sample("dx", runs.of(outputs["dx"]), *dx, call.dtype)


def training_gradients(call: Call, inputs: Tensors, gradients: Tensors) -> Iterator[Sample]:
    """Whole channels, since dx depends on sums that a fused kernel need not return."""
    columns = _Columns(call)
    picked, count = columns.picked, columns.outer * columns.inner

    def blocks() -> Iterator[tuple[Estimate, Array]]:
        normalised = (columns.normalised(x, inputs, picked) for x in columns.blocks(inputs["x"]))
        return zip(normalised, columns.blocks(inputs["grad"]), strict=True)

    dweight, dbias = reference.sums(blocks(), len(picked))
    for name, total in (("weight", dweight), ("bias", dbias)):
        if name in gradients:
            yield Sample(
                f"the gradient of {name}", _vector(gradients, name, picked), *total, tensor_dtype(gradients[name])
            )
    if "x" not in gradients:
        return
    weight, variance = (in_range(_vector(inputs, name, picked, 1.0)) for name in ("weight", "variance"))
    factor = weight / np.sqrt(variance + columns.epsilon)
    for (n, grad), actual in zip(blocks(), columns.blocks(gradients["x"]), strict=True):
        value, scale = reference.input_gradient(n, grad, factor, dweight.value / count, dbias.value / count)
        inherited = np.abs(factor) * (dbias.scale + n.scale * dweight.scale) / count
        yield Sample(
            "the gradient of x", actual, np.where(np.abs(value) < 1e11, value, np.nan), scale + inherited, call.dtype
        )


def running(call: Call, inputs: Tensors, outputs: Tensors) -> Iterator[Sample]:
    every = slice(None)
    for (name, spec), sources in zip(
        call.outputs.items(), (("running_mean", "mean"), ("running_var", "variance")), strict=True
    ):
        old, new = (in_range(_vector(inputs, source, every)) for source in sources)
        expected = reference.running(old, new, call.options["momentum"])
        yield Sample(name, _vector(outputs, name, every), *expected, spec.dtype)
