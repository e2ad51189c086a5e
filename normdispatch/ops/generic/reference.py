"""The guard's reference for a plain function: the function itself, on the CPU in float64."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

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
from normdispatch.verify.guard import Evidence, readers
from normdispatch.verify.sampling import (
    BLOCK_VALUES,
    Block,
    Reader,
    Readers,
    Sample,
    sample_positions,
    source_rows,
    spans,
)
from normdispatch.verify.tolerances import tolerance

Arrays = Mapping[str, Array]
Keep = Callable[[Reader], Array]  # It gives the part of a result that is compared.

# Inputs are nudged by this share of the guard's tolerance, so the change that it makes is allowed eight times over.
_NUDGE = 1 / 8
_MOST_RUN_WHOLE = 1 << 18  # A call of more values is first checked as if its rows were independent.


def _whole(tensor: Reader) -> Array:
    return tensor.read().reshape(tensor.shape)


def _sampled(tensor: Reader) -> Array:
    """All of a small tensor, and of a large one a few stretches, as rows."""
    if tensor.size <= _MOST_RUN_WHOLE:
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
    """It runs some rows of a call if they are independent, and else all of it."""

    def __init__(self, plain: PlainFunction) -> None:
        self._plain = plain

    def sample_forward(self, call: Call, inputs: Readers, outputs: Readers) -> Iterable[Sample]:
        return self._by_rows_if_that_agrees(call, lambda it: it._forward(call, inputs, outputs))

    def sample_backward(self, call: Call, grads: Readers, saved: Readers, gradients: Readers) -> Iterable[Sample]:
        return self._by_rows_if_that_agrees(call, lambda it: it._backward(call, grads, saved, gradients))

    def _by_rows_if_that_agrees(self, call: Call, sample: Callable[[Reference], Iterator[Sample]]) -> Iterable[Sample]:
        """Rows that depend on others would not agree, so a wrong guess costs a little time and accuses nobody."""
        specs = [*call.inputs.values(), *call.outputs.values()]
        leading, *others = {spec.shape[:-1] for spec in call.outputs.values()}
        rows = tuple(name for name, it in call.inputs.items() if len(it.shape) > 1 and _spreads_to(it.shape, leading))
        if rows and not others and not self._plain.independent_rows and sum(it.size for it in specs) > _MOST_RUN_WHOLE:
            with contextlib.suppress(Exception):  # The function may refuse so few rows in any way.
                samples = list(sample(Reference(replace(self._plain, independent_rows=rows))))
                if Evidence(it.dtype for it in specs).add(samples).is_conclusive:
                    return samples
        return sample(self)

    def _forward(self, call: Call, inputs: Readers, outputs: Readers) -> Iterator[Sample]:
        part = _Part(self._plain, call)
        estimates = estimate_results(self._plain, call.inputs, self._plain.options_of(call), part.of(inputs), part.keep)
        for (name, actual), estimate in zip(part.kept_of(outputs).items(), estimates, strict=True):
            yield Sample(name, actual, *estimate, outputs[name].dtype)

    def _backward(self, call: Call, grads: Readers, saved: Readers, gradients: Readers) -> Iterator[Sample]:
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
        sums = {name: (np.zeros(gradients[name].shape), np.zeros(gradients[name].shape)) for name in summed}
        for part in sampled.every_part() if summed else ():
            expected = estimates(part)
            for name, (total, squares) in sums.items():
                part.add(total, name, expected[name].value)
                part.add(squares, name, np.square(expected[name].scale))
        for name, (total, squares) in sums.items():
            actual, scale = gradients[name].read().reshape(total.shape), np.maximum(np.abs(total), np.sqrt(squares))
            yield Sample(f"the gradient of {name}", actual, total, scale, gradients[name].dtype)


def _spreads_to(shape: Sequence[int], leading: Sequence[int]) -> bool:
    own = shape[:-1]
    return len(own) <= len(leading) and all(a in (1, b) for a, b in zip(own[::-1], leading[::-1], strict=False))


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
        self.keep = _whole if self._leading else _sampled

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
                arrays[name] = _whole(tensor)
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
