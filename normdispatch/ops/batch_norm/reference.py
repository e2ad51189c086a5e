"""Batch norm's steps in float64 NumPy over [values, channels], and the parts of a call that the guard compares."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from normdispatch.dispatch.contract import Call
from normdispatch.dtypes import Array
from normdispatch.ops.estimates import ColumnSum, Estimate, in_range, inverse_spread
from normdispatch.verify.sampling import BLOCK_VALUES, Reader, Readers, Sample, blocks_across, sample_positions, spans

_SAMPLED_CHANNELS = 16
_ELEMENTS_PER_RUN = 256

# A mean is itself rounded, so each distance from it carries an error of this share of the tolerance.
_MEAN_ROUNDING = 0.1


class Moments(NamedTuple):
    values: int  # This is their number in each channel.
    mean: Array
    variance: Array


def merge(counts: Array, means: Array, variances: Array) -> tuple[Array, Array]:
    """The mean and variance of several batches together, from the spread within each and that between them."""
    shares = counts / counts.sum()
    mean = shares @ means
    distances = means - mean
    return mean, shares @ variances + shares @ np.square(distances, out=distances)


def moments(blocks: Iterable[Array]) -> tuple[Estimate, Estimate]:
    mean, variance = merge(*map(np.array, zip(*map(_of_block, blocks), strict=True)))
    size, spread = np.abs(mean), np.sqrt(variance)
    return Estimate(mean, size + spread), Estimate(variance, variance + _MEAN_ROUNDING * size * spread + 1e-7 * size**2)


def _of_block(block: Array) -> Moments:
    shifted = block - block[0]  # NumPy adds rows one after another, which drifts under a large mean.
    return Moments(len(block), block[0] + shifted.mean(0), shifted.var(0))


def normalised(x: Array, mean: Array, variance: Array, epsilon: float) -> Estimate:
    inverse = inverse_spread(variance, epsilon)
    return Estimate((x - mean) * inverse, (np.abs(x - mean) + _MEAN_ROUNDING * np.abs(mean)) * inverse)


def normalise(n: Estimate, weight: Array, bias: Array) -> Estimate:
    return Estimate(n.value * weight + bias, n.scale * np.abs(weight) + np.abs(bias))


def sums(blocks: Iterable[tuple[Estimate, Array]], channels: int) -> tuple[Estimate, Estimate]:
    """Each block is (normalised x, gradient)."""
    dweight, dbias = ColumnSum(channels), ColumnSum(channels)
    for n, grad in blocks:
        dweight.add(grad * n.value, np.abs(grad) * n.scale)
        dbias.add(grad)
    return dweight.estimate(), dbias.estimate()


def input_gradient(n: Estimate, grad: Array, factor: Array, mean_dweight: Array, mean_dbias: Array) -> Estimate:
    """`factor` is weight / sqrt(variance + epsilon)."""
    value = factor * (grad - mean_dbias - n.value * mean_dweight)
    return Estimate(value, np.abs(factor) * (np.abs(grad) + np.abs(mean_dbias) + n.scale * np.abs(mean_dweight)))


def running(old: Array, new: Array, momentum: float) -> Estimate:
    terms = old * momentum, new * (1 - momentum)
    return Estimate(terms[0] + terms[1], np.abs(terms[0]) + np.abs(terms[1]))


def _vector(tensors: Readers, name: str, channels: Array | slice, default: float = 0.0) -> Array:
    if name not in tensors:
        return np.full(1, default)
    return tensors[name].read()[channels]


class _Layout:
    """It sees x as [outer, channels, inner]."""

    def __init__(self, call: Call) -> None:
        shape = call.inputs["x"].shape
        axis = len(shape) - 1 if call.options["channels_last"] else 1
        self.outer, self.channels, self.inner = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
        self.epsilon: float = call.options.get("epsilon", 0.0)


class _Columns(_Layout):
    """All the values of a few channels, for a step that sums over them."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self.picked = np.array(sample_positions(self.channels, _SAMPLED_CHANNELS))

    def blocks(self, tensor: Reader) -> Iterator[Array]:
        width = self.channels * self.inner
        if width <= BLOCK_VALUES:
            for rows in spans(self.outer, BLOCK_VALUES // width):
                block = tensor.read(rows.start * width, rows.stop * width).reshape(-1, self.channels, self.inner)
                yield in_range(block[:, self.picked].transpose(0, 2, 1).reshape(-1, len(self.picked)))
            return
        for index in range(self.outer):
            for part in blocks_across((index * self.channels + self.picked).tolist(), self.inner):
                yield in_range(part.of(tensor).T)

    def operands(self, inputs: Readers) -> Iterator[tuple[Estimate, Array]]:
        """Blocks of the normalised x, each with that of the gradient."""
        mean, variance = (in_range(_vector(inputs, name, self.picked)) for name in ("mean", "variance"))
        for x, grad in zip(self.blocks(inputs["x"]), self.blocks(inputs["grad"]), strict=True):
            yield normalised(x, mean, variance, self.epsilon), grad

    def samples(self, outputs: Readers, names: Sequence[str], estimates: Sequence[Estimate]) -> Iterator[Sample]:
        for name, estimate in zip(names, estimates, strict=True):
            if name in outputs:
                yield Sample(name, _vector(outputs, name, self.picked), *estimate, outputs[name].dtype)


class _Runs(_Layout):
    """A few runs of consecutive elements, the first and the last included, for an elementwise step."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        size = call.inputs["x"].size
        self._length = min(size, _ELEMENTS_PER_RUN)
        self._starts = sample_positions(size - self._length + 1)
        self.channel = np.add.outer(self._starts, np.arange(self._length)).ravel() // self.inner % self.channels

    def of(self, tensor: Reader) -> Array:
        return np.concatenate([tensor.read(start, start + self._length) for start in self._starts])

    def vector(self, tensors: Readers, name: str, default: float = 0.0) -> Array:
        return in_range(_vector(tensors, name, self.channel, default))

    def normalised(self, inputs: Readers) -> Estimate:
        x = in_range(self.of(inputs["x"]))
        return normalised(x, self.vector(inputs, "mean"), self.vector(inputs, "variance"), self.epsilon)


def sample_moments(call: Call, inputs: Readers, outputs: Readers) -> Iterator[Sample]:
    columns = _Columns(call)
    yield from columns.samples(outputs, ("mean", "variance"), moments(columns.blocks(inputs["x"])))


def sample_normalise(call: Call, inputs: Readers, outputs: Readers) -> Iterator[Sample]:
    runs = _Runs(call)
    n = runs.normalised(inputs)
    y = normalise(n, runs.vector(inputs, "weight", 1.0), runs.vector(inputs, "bias"))
    yield Sample("y", runs.of(outputs["y"]), *y, call.dtype)


def sample_sums(call: Call, inputs: Readers, outputs: Readers) -> Iterator[Sample]:
    columns = _Columns(call)
    yield from columns.samples(outputs, ("dweight", "dbias"), sums(columns.operands(inputs), len(columns.picked)))


def sample_input_gradient(call: Call, inputs: Readers, outputs: Readers) -> Iterator[Sample]:
    runs = _Runs(call)
    n = runs.normalised(inputs)
    factor = runs.vector(inputs, "weight", 1.0) * inverse_spread(runs.vector(inputs, "variance"), runs.epsilon)
    means = (runs.vector(inputs, name) / call.options["count"] for name in ("dweight", "dbias"))
    dx = input_gradient(n, in_range(runs.of(inputs["grad"])), factor, *means)
    yield Sample("dx", runs.of(outputs["dx"]), *dx, call.dtype)


def sample_training(call: Call, inputs: Readers, outputs: Readers) -> Iterator[Sample]:
    yield from sample_moments(call, inputs, outputs)
    yield from sample_normalise(call, {**inputs, **outputs}, outputs)


def sample_training_backward(call: Call, grads: Readers, saved: Readers, gradients: Readers) -> Iterator[Sample]:
    """It reads whole channels, since dx depends on sums that a fused kernel need not return."""
    columns, inputs = _Columns(call), {**saved, "grad": grads["y"]}
    picked, count = columns.picked, columns.outer * columns.inner
    dweight, dbias = sums(columns.operands(inputs), len(picked))
    for sample in columns.samples(gradients, ("weight", "bias"), (dweight, dbias)):
        yield sample._replace(name=f"the gradient of {sample.name}")
    if "x" not in gradients:
        return
    weight, variance = (in_range(_vector(inputs, name, picked, 1.0)) for name in ("weight", "variance"))
    factor = weight / np.sqrt(variance + columns.epsilon)
    for (n, grad), actual in zip(columns.operands(inputs), columns.blocks(gradients["x"]), strict=True):
        value, scale = input_gradient(n, grad, factor, dweight.value / count, dbias.value / count)
        inherited = np.abs(factor) * (dbias.scale + n.scale * dweight.scale) / count
        yield Sample(
            "the gradient of x", actual, np.where(np.abs(value) < 1e11, value, np.nan), scale + inherited, call.dtype
        )


def sample_running(call: Call, inputs: Readers, outputs: Readers) -> Iterator[Sample]:
    every = slice(None)
    for (name, spec), sources in zip(
        call.outputs.items(), (("running_mean", "mean"), ("running_var", "variance")), strict=True
    ):
        old, new = (in_range(_vector(inputs, source, every)) for source in sources)
        expected = running(old, new, call.options["momentum"])
        yield Sample(name, _vector(outputs, name, every), *expected, spec.dtype)
