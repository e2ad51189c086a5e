"""The guard's reference for a plain function: the function itself, on the CPU in float64."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
from paddle import Tensor

from normdispatch._paddle.devices import call_isolated, host_place
from normdispatch._paddle.tensors import from_values, tensor_dtype
from normdispatch.autograd.nested import Graph, gradients_of
from normdispatch.dispatch.contract import Call, TensorSpec
from normdispatch.dtypes import FLOATS, Array, compute_dtype
from normdispatch.errors import is_out_of_memory
from normdispatch.ops.estimates import Estimate
from normdispatch.ops.generic.function import Options, PlainFunction
from normdispatch.verify.guard import readers
from normdispatch.verify.sampling import (
    BLOCK_VALUES,
    Block,
    Reader,
    Readers,
    Sample,
    sample_positions,
    some_along,
    source_rows,
    spans,
)
from normdispatch.verify.tolerances import tolerance

Arrays = Mapping[str, Array]
Keep = Callable[[Reader], Array]  # It gives the part of a result that is compared.

# Inputs are nudged by this share of the guard's tolerance, so the change that it makes is allowed eight times over.
_NUDGE = 1 / 8
_MOST_COMPARED = 1 << 18  # Of a larger result that has no independent rows, only a sample is compared.


def _whole(tensor: Reader) -> Array:
    return tensor.read().reshape(tensor.shape)


def _sampled(tensor: Reader) -> Array:
    """All of a small tensor, and of a large one a few stretches, as rows."""
    if tensor.size <= _MOST_COMPARED:
        return _whole(tensor)
    width = min(tensor.shape[-1], BLOCK_VALUES)
    starts = [it * width for it in sample_positions(tensor.size // width, max(6, BLOCK_VALUES // width // 8))]
    return np.stack([tensor.read(it, it + width) for it in (*starts[:-1], tensor.size - width)])


def estimate_results(
    plain: PlainFunction, specs: Mapping[str, TensorSpec], options: Options, inputs: Arrays, keep: Keep = _whole
) -> list[Estimate]:
    def compute(convert: Callable[[Array, str], Tensor]) -> Sequence[Tensor]:
        return plain.results({name: convert(values, specs[name].dtype) for name, values in inputs.items()}, options)

    return _estimates(compute, specs, keep)


def estimate_gradients(
    plain: PlainFunction,
    specs: Mapping[str, TensorSpec],
    options: Options,
    inputs: Arrays,
    grads: Sequence[Array],
    keep: Keep = _whole,
) -> dict[str, Estimate]:
    """Those of the inputs that need one, given a gradient for each float result."""

    def compute(convert: Callable[[Array, str], Tensor]) -> Sequence[Tensor]:
        def float_results(leaves: Sequence[Tensor], graph: Graph) -> list[Tensor]:
            results = plain.results(dict(zip(inputs, leaves, strict=True)), options)
            return [result.astype(incoming[0].dtype) for result in results if tensor_dtype(result) in FLOATS]

        tensors = [convert(values, specs[name].dtype) for name, values in inputs.items()]
        for name, tensor in zip(inputs, tensors, strict=True):
            tensor.stop_gradient = not specs[name].needs_grad
        incoming = [convert(grad, "float32") for grad in grads]
        return [it for it in gradients_of(float_results, tensors, incoming) if it is not None]

    return dict(zip((name for name in inputs if specs[name].needs_grad), _estimates(compute, specs, keep), strict=True))


def _estimates(compute: Callable[..., Sequence[Tensor]], specs: Mapping[str, TensorSpec], keep: Keep) -> list[Estimate]:
    """The terms behind each value are not known, so their size is taken from a second run on nudged inputs."""
    random, working = np.random.default_rng(0), compute_dtype(*(spec.dtype for spec in specs.values()))

    def run(wide: str, nudge: float) -> list[tuple[Array, bool]]:
        def convert(values: Array, dtype: str) -> Tensor:
            if dtype in FLOATS and nudge:
                factors = np.asarray(1 + nudge * random.standard_normal(values.shape, np.dtype(wide)))
                values = np.multiply(factors, values, out=factors)
            return from_values(values, wide if dtype in FLOATS else dtype, host_place())

        results = call_isolated(None, False, compute, convert)
        return [(keep(it), it.dtype in FLOATS) for it in readers({str(i): it for i, it in enumerate(results)}).values()]

    def run_or_plain(wide: str, nudge: float) -> list[tuple[Array, bool]]:
        """The function may hold a float32 tensor that does not promote, or refuse a value just out of its domain."""
        try:
            return run(wide, nudge)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return run(working, 0)

    nudge = _NUDGE * tolerance(*(spec.dtype for spec in specs.values())).guard
    return [
        Estimate(value, _scale(value, np.abs(nudged - value) / nudge)) if is_float else _where_stable(value, nudged)
        for (value, is_float), (nudged, _) in zip(run_or_plain("float64", 0), run_or_plain(working, nudge), strict=True)
    ]


def _scale(value: Array, change: Array) -> Array:
    """One value's change may be small by chance, so those of its row and its column count too."""
    finite = np.where(np.isfinite(change), change, 0).reshape(-1, value.shape[-1] if value.ndim else 1)
    typical = np.maximum(finite.mean(0), finite.mean(1, keepdims=True)).reshape(value.shape)
    return np.asarray(np.abs(value) + np.maximum(change, typical))


def _where_stable(value: Array, nudged: Array) -> Estimate:
    """An index or a flag must be exact, unless a rounding error could change it."""
    return Estimate(value, np.where(value == nudged, 0, np.inf))


class Reference:
    """It runs a whole call, or only some rows if the op has declared them independent."""

    def __init__(self, plain: PlainFunction) -> None:
        self._plain = plain

    def sample_forward(self, call: Call, inputs: Readers, outputs: Readers) -> Iterator[Sample]:
        inputs, outputs = self._narrowed(inputs), self._narrowed(outputs)
        part = _Part(self._plain, call)
        estimates = estimate_results(self._plain, call.inputs, self._plain.options_of(call), part.of(inputs), part.keep)
        for (name, actual), estimate in zip(part.kept_of(outputs).items(), estimates, strict=True):
            yield Sample(name, actual, *estimate, outputs[name].dtype)

    def _narrowed(self, tensors: Readers) -> Readers:
        axes = self._plain.independent_axis
        return {name: some_along(it, axes[name]) if name in axes else it for name, it in tensors.items()}

    def sample_backward(self, call: Call, grads: Readers, saved: Readers, gradients: Readers) -> Iterator[Sample]:
        grads, saved, gradients = map(self._narrowed, (grads, saved, gradients))

        def estimates(part: _Part) -> dict[str, Estimate]:
            incoming = list(part.of(grads).values())
            return estimate_gradients(
                self._plain, call.inputs, self._plain.options_of(call), part.of(saved), incoming, part.keep
            )

        sampled = _Part(self._plain, call)
        summed = [name for name in gradients if not sampled.has_own_rows(name)]
        if direct := {name: reader for name, reader in gradients.items() if name not in summed}:
            expected = estimates(sampled)
            for name, actual in sampled.kept_of(direct).items():
                yield Sample(f"the gradient of {name}", actual, *expected[name], direct[name].dtype)

        # The gradient of a tensor that rows share is a sum over all of them, which is taken a block at a time.
        actuals = {name: sampled.keep(gradients[name]) for name in summed}
        sums = {name: (np.zeros_like(it), np.zeros_like(it)) for name, it in actuals.items()}
        for part in sampled.every_part() if summed else ():
            expected = estimates(part)
            for name, (total, squares) in sums.items():
                part.add(total, name, expected[name].value)
                part.add(squares, name, np.square(expected[name].scale))
        for name, (total, squares) in sums.items():
            scale = np.maximum(np.abs(total), np.sqrt(squares))
            yield Sample(f"the gradient of {name}", actuals[name], total, scale, gradients[name].dtype)


class _Part:
    """Some rows of a call, by default a sample, as a smaller call. Without independent rows it is the whole call."""

    def __init__(self, plain: PlainFunction, call: Call, rows: Sequence[int] | None = None) -> None:
        self._plain, self._call = plain, call
        names = [name for name in plain.independent_rows if name in call.inputs]
        self._leading = next(iter(call.outputs.values())).shape[:-1] if names else ()
        specs = {**{name: call.inputs[name] for name in names}, **call.outputs} if self._leading else {}
        rank = len(self._leading) + 1
        self._shapes = {name: (1,) * (rank - len(spec.shape)) + spec.shape for name, spec in specs.items()}
        self._rows = sample_positions(math.prod(self._leading)) if rows is None else rows

    def keep(self, result: Reader) -> Array:
        shared = [it.shape for name, it in self._call.inputs.items() if name not in self._shapes]
        return _sampled(result) if not self._leading or result.shape in shared else _whole(result)

    def kept_of(self, results: Readers) -> dict[str, Array]:
        return self.of(results) if self._leading else {name: _sampled(it) for name, it in results.items()}

    def has_own_rows(self, name: str) -> bool:
        return not self._leading or self._shapes.get(name, ())[:-1] == self._leading

    def every_part(self) -> Iterator[_Part]:
        step = max(1, 4 * BLOCK_VALUES // max(shape[-1] for shape in self._shapes.values()))
        return (_Part(self._plain, self._call, rows) for rows in spans(math.prod(self._leading), step))

    def of(self, tensors: Readers) -> dict[str, Array]:
        arrays = {}
        for name, tensor in tensors.items():
            if (shape := self._shapes.get(name)) is None:
                is_widened_later = tensor.dtype == "float32" and tensor.size > _MOST_COMPARED
                arrays[name] = (
                    tensor.stored(0, tensor.size).reshape(tensor.shape) if is_widened_later else _whole(tensor)
                )
            else:
                block = Block(self._rows, range(shape[-1]), shape[-1])
                rows = block.of_broadcast(tensor, (*self._leading, shape[-1]), shape)
                arrays[name] = rows.reshape(*[1] * (len(shape) - 2), *rows.shape)
        return arrays

    def add(self, total: Array, name: str, values: Array) -> None:
        if (shape := self._shapes.get(name)) is None:
            total += values
        else:
            targets = source_rows(self._rows, (*self._leading, 1), shape)
            np.add.at(total.reshape(-1, shape[-1]), targets, values.reshape(-1, shape[-1]))
