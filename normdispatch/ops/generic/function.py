"""A plain function of tensors in the forms that the dispatcher needs, all with a kernel's signature."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from paddle import Tensor

from normdispatch._paddle.devices import call_isolated, default_place, host_place, host_random_state, is_on_host
from normdispatch._paddle.tensors import (
    Tensors,
    contiguous,
    from_values,
    is_allocated,
    read_elements,
    tensor_dtype,
    to_array,
)
from normdispatch._paddle.tracing import is_traced
from normdispatch.autograd.copies import distinct_copy, make_contiguous, transfer
from normdispatch.autograd.nested import Graph, gradients_of
from normdispatch.dispatch.arguments import is_symbolic
from normdispatch.dispatch.contract import Call, TensorSpec
from normdispatch.dispatch.op import Description, Function, size_bucket
from normdispatch.dtypes import FLOATS, HALVES, Array, widen
from normdispatch.ops.primitives import cast
from normdispatch.verify.health import put_bounded
from normdispatch.verify.notices import warn_once

Options = Mapping[str, Any]  # These are the options that are off their defaults.
Specs = Mapping[str, TensorSpec]


@dataclass(frozen=True)
class PlainFunction:
    name: str
    function: Function
    inputs: tuple[str, ...]
    positional_count: int = 0
    defaults: Mapping[str, Any] = field(default_factory=dict)
    independent_rows: tuple[str, ...] = ()
    independent_axis: Mapping[str, int] = field(default_factory=dict)  # Each place along it is a call of its own.
    _outputs: dict[Hashable, dict[str, TensorSpec]] = field(default_factory=dict)

    def results(self, tensors: Tensors, options: Options) -> tuple[Tensor, ...]:
        """Tensors that the function makes from nothing land beside its inputs, and not on the default device."""
        first = tensors[self.inputs[0]]
        with contextlib.nullcontext() if is_symbolic(first) else default_place(first.place):
            result = self.function(*map(tensors.get, self.inputs), **options)
        is_several = isinstance(result, (tuple, list)) and len(result) > 1
        results = tuple(result) if is_several else (result,)
        if not all(isinstance(it, Tensor) or is_traced(it) for it in results):
            kinds = ", ".join(type(it).__name__ for it in results)
            raise TypeError(f"{self.name} must return a tensor, or a tuple of two or more, but returned {kinds}")
        return results

    def options_of(self, call: Call) -> Options:
        return {name: value for name, value in call.options.items() if name.lower() in call.features}

    def describe(self, inputs: Specs, *given: tuple[str, type, Any]) -> Description:
        for name, _, value in given:
            if isinstance(value, Tensor) or is_traced(value):
                raise TypeError(f"{name} is keyword-only, and so an option. To pass a tensor, make it positional")
            try:
                hash(value)
            except TypeError:
                raise TypeError(f"the option {name} must be hashable or a list, not {type(value).__name__}") from None
        options = {name: default for name, default in self.defaults.items() if name not in self.inputs}
        changed = {name: value for name, _, value in given if not _is_default(value, options[name])}
        is_mixed = len({spec.dtype for spec in inputs.values() if spec.dtype in FLOATS}) > 1
        return Description({}, options | changed, {"mixed_dtypes": is_mixed})

    def outputs(self, tensors: Tensors, options: Options) -> dict[str, TensorSpec]:
        """The results' specs come from a run on the CPU, of two rows if they are independent.

        Tracing would be cheaper, but Paddle's static mode reaches other threads, and crashes on an eager tensor.
        """
        specs = {name: TensorSpec(tuple(it.shape), tensor_dtype(it)) for name, it in tensors.items()}
        rows = [name for name in self.independent_rows if name in specs]
        leading = np.broadcast_shapes(*(specs[name].shape[:-1] for name in rows))
        is_cut = bool(leading) and all(spec.size for spec in specs.values())
        two_rows = (*[1] * (len(leading) - 1), 2)
        if is_cut:
            specs |= {name: specs[name]._replace(shape=(*two_rows, (1, *specs[name].shape)[-1])) for name in rows}
        key: Any = (*specs.items(), *sorted((name, type(value), value) for name, value in options.items()))
        if (outputs := self._outputs.get(key)) is None:
            _refuse_complex(specs)
            arrays = {name: _values(tensors[name], spec.shape, is_cut and name in rows) for name, spec in specs.items()}
            outputs = call_isolated(None, True, self._result_specs, arrays, specs, options)
            _refuse_complex(outputs)
            put_bounded(self._outputs, key, outputs)
        for name, spec in outputs.items() if rows else ():
            if not spec.shape or spec.shape[:-1] != (two_rows if is_cut else leading):
                raise ValueError(f"{self.name} declares independent_rows, but {name} lacks a row for each of theirs")
        return {n: it._replace(shape=(*leading, it.shape[-1])) for n, it in outputs.items()} if is_cut else outputs

    def _result_specs(self, arrays: Mapping[str, Array], specs: Specs, options: Options) -> dict[str, TensorSpec]:
        """The function's own error for arguments that it cannot take comes from here."""

        def run(substitutes: Mapping[str, str]) -> list[TensorSpec]:
            dtypes = {name: substitutes.get(spec.dtype, spec.dtype) for name, spec in specs.items()}
            tensors = {name: from_values(it, dtypes[name], host_place()) for name, it in arrays.items()}
            results = self._results_without_draws(tensors, options)
            self._check_closure(results)
            return [TensorSpec(tuple(it.shape), tensor_dtype(it)) for it in results]

        halves = [spec.dtype for spec in specs.values() if spec.dtype in HALVES]
        try:
            found = run({})
        except RuntimeError:
            if not halves:
                raise
            # The CPU lacks a half-precision kernel. A result is of the half type if it follows that type to both
            # wider ones, and does not follow the float32 inputs.
            found = run(dict.fromkeys(HALVES, "float32"))
            is_mixed = any(spec.dtype == "float32" for spec in specs.values())
            try:
                doubled = run(dict.fromkeys(HALVES, "float64"))
                others = run({**dict.fromkeys(HALVES, "float32"), "float32": "float64"}) if is_mixed else found
            except (RuntimeError, ValueError):
                doubled, others = [it._replace(dtype="float64") for it in found], found
            found = [
                it._replace(dtype=halves[0])
                if (it.dtype, a.dtype, b.dtype) == ("float32", "float64", "float32")
                else it
                for it, a, b in zip(found, doubled, others, strict=True)
            ]
        names = ["the result"] if len(found) == 1 else [f"result {index}" for index in range(len(found))]
        return dict(zip(names, found, strict=True))

    def _results_without_draws(self, tensors: Tensors, options: Options) -> tuple[Tensor, ...]:
        """Another thread may have moved the generator, so only two runs with different results prove a draw."""
        before, results = host_random_state(), self.results(tensors, options)
        if host_random_state() != before:
            # Zeros would hide a dropout's draws.
            given = {
                name: from_values(np.full(it.shape, 0.5), tensor_dtype(it), host_place())
                if "float" in tensor_dtype(it)
                else it
                for name, it in tensors.items()
            }
            first, second = ([to_array(it).tobytes() for it in self.results(given, options)] for _ in range(2))
            if first != second:
                raise TypeError(f"{self.name} draws random numbers, which backward would not repeat; pass them in")
        return results

    def _check_closure(self, results: Sequence[Tensor]) -> None:
        """The inputs were frozen and on the CPU, so any other result comes from a tensor that the function holds."""
        if not all(result.stop_gradient for result in results):
            raise TypeError(f"{self.name} uses a trainable tensor that is not an argument, which would get no gradient")
        if not all(is_on_host(result) for result in results if is_allocated(result)):
            message = f"{self.name} uses a tensor on the device that is not an argument, so its guard runs there too"
            warn_once(("closure", self.name), f"{message}, and cannot see the device's faults. Pass it as an argument.")

    def call_class(self, call: Call) -> object:
        """Kernels take other paths for a last axis that does not fill a vector."""
        shapes = [(*map(size_bucket, it.shape), sum(it.shape[-1:]) % 8) for it in call.inputs.values()]
        return call.options, shapes

    def on_device(self, *arguments: Tensor, **keywords: Any) -> Any:
        tensors, options = self._split(arguments, keywords)
        results = list(self.results(tensors, options))
        if not is_symbolic(arguments[0]):
            # The function may return an input or a view of one, but the results of a kernel are its own.
            others = [tensor for tensor in tensors.values() if is_allocated(tensor)]
            for index, result in enumerate(results):
                if is_allocated(result) and 0 not in result.shape:
                    result = make_contiguous(result)
                    results[index] = distinct_copy(result) if any(_overlap(result, it) for it in others) else result
                    others.append(results[index])
        return tuple(results) if len(results) > 1 else results[0]

    def on_host(self, *arguments: Tensor, **keywords: Any) -> Any:
        """Paddle has few CPU kernels for the half types, so they are computed in float32."""
        tensors, options = self._split(arguments, keywords)
        copies = {name: cast(transfer(t, host_place()), _widened(tensor_dtype(t))) for name, t in tensors.items()}
        pairs = zip(self.results(copies, options), self.outputs(tensors, options).values(), strict=True)
        results = tuple(transfer(cast(result, spec.dtype), arguments[0].place) for result, spec in pairs)
        return results if len(results) > 1 else results[0]

    def backward_of(self, forward: Function) -> Function:
        """A backward kernel that runs `forward` again under Paddle's autograd."""

        def backward(*arguments: Tensor, **keywords: Any) -> tuple[Tensor | None, ...]:
            count = self.positional_count
            tensors, options = self._split(arguments[-count:], keywords)

            def float_results(leaves: Sequence[Tensor], graph: Graph) -> list[Tensor]:
                optional = dict(zip(list(tensors)[count:], leaves[count:], strict=True))
                result = forward(*leaves[:count], **optional, **options)
                return [it for it in (result if type(result) is tuple else [result]) if tensor_dtype(it) in FLOATS]

            return tuple(gradients_of(float_results, list(tensors.values()), arguments[:-count]))

        return backward

    def _split(self, arguments: Sequence[Tensor], keywords: Mapping[str, Any]) -> tuple[Tensors, Options]:
        given = dict(zip(self.inputs, arguments, strict=False), **keywords)
        return {name: given.pop(name) for name in self.inputs if name in given}, given


def _values(tensor: Tensor, shape: tuple[int, ...], is_cut: bool) -> Array:
    """The tensor's values, or its first row repeated to fill `shape`."""
    stored = read_elements(contiguous(tensor.detach()), 0, shape[-1]) if is_cut else to_array(tensor)
    stored = np.broadcast_to(stored, shape) if is_cut else stored
    return widen(stored) if stored.dtype == np.uint16 else stored


def _refuse_complex(specs: Specs) -> None:
    for name, spec in specs.items():
        if "complex" in spec.dtype:
            raise TypeError(f"{name} is {spec.dtype}, but an op's tensors must be real; use paddle.as_real")


def _is_default(value: Any, default: Any) -> bool:
    return bool(value == (tuple(default) if isinstance(default, list) else default))


def _widened(dtype: str) -> str:
    return "float32" if dtype in HALVES else dtype


def _overlap(result: Tensor, other: Tensor) -> bool:
    return bool(
        other.data_ptr() <= result.data_ptr() < other.data_ptr() + math.prod(other.shape) * other.element_size()
    )
