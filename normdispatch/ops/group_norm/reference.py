"""GroupNorm in float64 NumPy, and the groups of a real call that the guard compares with it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from normdispatch.dispatch.contract import Call
from normdispatch.dtypes import Array
from normdispatch.ops import estimates
from normdispatch.ops.batch_norm.reference import normalise
from normdispatch.ops.estimates import ColumnSum, Estimate, in_range
from normdispatch.verify.sampling import (
    BLOCK_VALUES,
    Block,
    Reader,
    Readers,
    Sample,
    blocks_across,
    sample_positions,
    some_blocks,
    spans,
)

_SAMPLED_GROUPS, _SAMPLED_BATCH = 3, 3

# It gives a tensor's values in a block, as [..., positions, channels of a group], or None if there is no such tensor.
Read = Callable[[str, Any], Array | None]


class Groups:
    """Some groups of a call. One may be too large to hold, so they come in blocks, and their statistics are summed."""

    def __init__(self, read: Read, blocks: Sequence[Any], options: Mapping[str, Any]) -> None:
        self._read, self._blocks, self._has_silu = read, blocks, bool(options["activation"])
        self._mean = self._group_mean(lambda block: self._get("x", block))
        variance = self._group_mean(lambda block: np.square(self._get("x", block) - self._mean))
        self._inverse = estimates.inverse_spread(variance, options["epsilon"])

    def _group_mean(self, terms: Callable[[Any], Array]) -> Array:
        total, count = np.zeros(1), 0
        for values in map(terms, self._blocks):
            # NumPy sums only the last axis pairwise, and would drift along any other.
            flat = values.reshape(*values.shape[:-2], 1, -1)
            total, count = total + flat.sum(-1, keepdims=True), count + flat.shape[-1]
        return total / count

    def _get(self, name: str, block: Any, default: float = 0.0) -> Array:
        values = self._read(name, block)
        return np.full(1, default) if values is None else values

    def _normalised(self, block: Any) -> Estimate:
        return estimates.centred(self._get("x", block), self._mean, self._inverse)

    def _affine(self, block: Any) -> Estimate:
        return normalise(self._normalised(block), self._get("weight", block, 1.0), self._get("bias", block))

    def y(self, block: Any) -> Estimate:
        z = self._affine(block)
        if not self._has_silu:
            return z
        value, slope = estimates.silu(z.value)
        return Estimate(value.value, z.scale * slope.scale)

    def dbias_terms(self, block: Any) -> Estimate:
        grad = self._get("grad", block)
        if not self._has_silu:
            return Estimate(grad, np.abs(grad))
        z = self._affine(block)
        slope = estimates.silu(z.value)[1]
        # An error in z moves the slope, whose own slope is at most a half, and less where it is itself small.
        return Estimate(grad * slope.value, np.abs(grad) * (slope.scale + z.scale * np.minimum(slope.scale, 0.5)))

    def dweight_terms(self, block: Any) -> Estimate:
        grad, n = self.dbias_terms(block), self._normalised(block)
        return Estimate(grad.value * n.value, grad.scale * n.scale)

    def _scaled(self, block: Any) -> Array:
        """The gradient that reaches the normalised x, and its product with that, each with its size."""
        (value, size), weight, n = self.dbias_terms(block), self._get("weight", block, 1.0), self._normalised(block)
        value, size = value * weight, size * np.abs(weight)
        return np.stack([value, size, value * n.value, size * n.scale])

    @functools.cached_property
    def _projections(self) -> Array:
        return self._group_mean(self._scaled)

    def dx(self, block: Any) -> Estimate:
        (value, size, _, _), n = self._scaled(block), self._normalised(block)
        mean, mean_size, along, along_size = self._projections
        scale = size + mean_size + n.scale * along_size
        return Estimate((value - mean - n.value * along) * self._inverse, scale * self._inverse)


Part = Callable[[Reader], Array]  # It reads one block of a tensor of x's shape.


class _Layout:
    def __init__(self, call: Call, tensors: Readers) -> None:
        x, self._options, self._tensors = call.inputs["x"], call.options, tensors
        self.batch, self._channels = x.shape[0], x.shape[-1 if call.options["channels_last"] else 1]
        self._positions, size = x.size // (self.batch * self._channels), self._channels // call.options["num_groups"]
        picked = sample_positions(call.options["num_groups"], _SAMPLED_GROUPS)
        self.picked = [range(group * size, (group + 1) * size) for group in picked]
        self.samples_per_block = max(1, BLOCK_VALUES // (self._channels * self._positions))

    def groups(self, samples: range, members: range) -> tuple[Groups, list[Part]]:
        """One group of channels in some samples, which are several only if they fit in a block."""

        def read(name: str, part: Part) -> Array | None:
            if (tensor := self._tensors.get(name)) is None:
                return None
            return in_range(tensor.read(members.start, members.stop) if name in ("weight", "bias") else part(tensor))

        parts = [functools.partial(self._read, samples, members, block) for block in self._blocks(samples, members)]
        return Groups(read, parts, self._options), list(parts)

    def _blocks(self, samples: range, members: range) -> list[Block]:
        channels, positions, first = self._channels, self._positions, samples.start
        if self._options["channels_last"]:
            rows = range(first * positions, samples.stop * positions)
            step = max(1, BLOCK_VALUES // channels)
            return [Block(rows[it.start : it.stop], range(channels), channels) for it in spans(len(rows), step)]
        if len(samples) > 1:
            return [Block(range(first * channels, samples.stop * channels), range(positions), positions)]
        return blocks_across(range(first * channels + members.start, first * channels + members.stop), positions)

    def _read(self, samples: range, members: range, block: Block, tensor: Reader) -> Array:
        values = block.of(tensor).reshape(len(samples), -1, len(block.columns))
        values = values if self._options["channels_last"] else values.swapaxes(1, 2)
        return values if values.shape[2] == len(members) else values[..., members.start : members.stop]

    def sampled(self) -> Iterator[tuple[Groups, Part]]:
        for sample in sample_positions(self.batch, _SAMPLED_BATCH):
            for members in self.picked:
                groups, parts = self.groups(range(sample, sample + 1), members)
                yield from ((groups, part) for part in some_blocks(parts))


def sample_forward(call: Call, inputs: Readers, outputs: Readers) -> Iterator[Sample]:
    for groups, part in _Layout(call, inputs).sampled():
        yield Sample("y", part(outputs["y"]), *groups.y(part), call.dtype)


def sample_backward(call: Call, grads: Readers, saved: Readers, gradients: Readers) -> Iterator[Sample]:
    layout = _Layout(call, {**saved, "grad": grads["y"]})
    for groups, part in layout.sampled() if "x" in gradients else ():
        yield Sample("the gradient of x", part(gradients["x"]), *groups.dx(part), call.dtype)

    # The parameters' gradients are sums over all samples, so only those of a few groups are checked.
    sums = {name: [ColumnSum(len(it)) for it in layout.picked] for name in ("weight", "bias") if name in gradients}
    for index, members in enumerate(layout.picked if sums else ()):
        for samples in spans(layout.batch, layout.samples_per_block):
            groups, parts = layout.groups(samples, members)
            for name, totals in sums.items():
                for terms in map(groups.dweight_terms if name == "weight" else groups.dbias_terms, parts):
                    totals[index].add(*(it.reshape(-1, len(members)) for it in terms))
    for name, totals in sums.items():
        actual = np.concatenate([gradients[name].read(it.start, it.stop) for it in layout.picked])
        expected, scale = map(np.concatenate, zip(*(total.estimate() for total in totals), strict=True))
        yield Sample(f"the gradient of {name}", actual, expected, scale, gradients[name].dtype)
