"""The inputs of one run, and the smaller or changed ones that our trials use."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle.base import core

# Inputs of more values are cut down where the model allows it. Those that stay above the second bound are not compared.
MOST_VALUES_UNCUT, MOST_VALUES = 1 << 18, 1 << 22
# An axis keeps its remainder by this, so that the usual strides and patch sizes divide it as they did.
_PERIOD = 192
_SAMPLES = 2
_BLANK = 1e-6  # Values that spread less than this are as good as constant.


class Input(NamedTuple):
    values: NDArray[Any]  # Paddle gives bfloat16 as uint16.
    lod: Any = ()

    def feed(self, handle: Any) -> None:
        if self.values.dtype == np.uint16:
            tensor = core.DenseTensor()
            tensor.set(self.values, paddle.CPUPlace())
            handle.share_external_data(tensor)
        else:
            handle.reshape(self.values.shape)
            handle.copy_from_cpu(self.values)
        if self.lod:
            handle.set_lod(self.lod)


Inputs = Mapping[str, Input]


def size_of(inputs: Inputs) -> int:
    return sum(it.values.size for it in inputs.values())


def cut_down(inputs: Inputs, declared: Mapping[str, list[int]]) -> Iterator[Inputs]:
    """Give smaller inputs to try, and at last these themselves, as far as they are within the bound."""
    size = size_of(inputs)
    if size > MOST_VALUES_UNCUT and not any(it.lod for it in inputs.values()):
        sizes = {size}
        for axes in slice(None), slice(1, None), slice(1):
            cut = {name: Input(_middle(it.values, declared.get(name, []), axes)) for name, it in inputs.items()}
            if size_of(cut) <= MOST_VALUES and size_of(cut) not in sizes:
                sizes.add(size_of(cut))
                yield cut
    if size <= MOST_VALUES:
        yield inputs


def _middle(values: NDArray[Any], declared: list[int], axes: slice) -> NDArray[Any]:
    """The margins of a page are blank, and would show no fault."""
    index = [slice(None)] * values.ndim
    for axis in range(values.ndim)[axes] if len(declared) == values.ndim else ():
        length = values.shape[axis]
        kept = min(length, _PERIOD + length % _PERIOD if axis else _SAMPLES)
        if declared[axis] < 0:
            index[axis] = slice((length - kept) // 2, (length + kept) // 2)
    return np.array(values[tuple(index)], order="C")


def with_noise_if_blank(inputs: Inputs) -> Inputs | None:
    """A program may warm its predictor up on a constant, which hides most faults."""
    if (name := _largest(inputs)) is None or not (values := inputs[name].values).size:
        return None
    random, kind = np.random.default_rng(0), values.dtype.kind
    if kind not in "fiu" or values.dtype == np.uint16 or _spread(values) > _BLANK:
        return None
    # An index is surely valid only up to the one that was given, or 1. Unsigned values are pixels.
    highest = 255 if kind == "u" else max(int(values.flat[0]), 1) if kind == "i" else 1
    noise = random.random(values.shape) * (highest + (kind != "f"))
    return {**inputs, name: inputs[name]._replace(values=noise.astype(values.dtype))}


def _largest(inputs: Inputs) -> str | None:
    return max(inputs, key=lambda it: inputs[it].values.size, default=None)


def _spread(values: NDArray[Any]) -> float:
    finite = values[np.isfinite(values)]
    return float(finite.max()) - float(finite.min()) if finite.size else 0


def nudged(inputs: Inputs, share: float, run: int) -> Inputs:
    """Runs come in pairs of opposite signs, so that every tie falls the other way in one of them."""
    random, sign = np.random.default_rng(run // 2), -1 if run % 2 else 1

    def nudge(name: str, values: NDArray[Any]) -> NDArray[Any]:
        # Beside the main input, whole numbers are sizes or indices, which a nudge would change by one.
        if values.dtype.kind != "f" or (name != _largest(inputs) and (values == np.round(values)).all()):
            return values
        step = sign * share * random.uniform(-2, 2, values.shape)
        return np.asarray(values + step * np.where(values == 0, share, values), values.dtype)

    return {name: it._replace(values=nudge(name, it.values)) for name, it in inputs.items()}
