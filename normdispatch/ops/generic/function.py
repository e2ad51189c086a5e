"""A plain function of tensors in the forms that the dispatcher needs, all with a kernel's signature."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from paddle import Tensor

from normdispatch._paddle.devices import Device, call_isolated, default_place, host_place
from normdispatch._paddle.tensors import Tensors, from_values, is_allocated, tensor_dtype
from normdispatch._paddle.tracing import is_traced, trace
from normdispatch.autograd.copies import distinct_copy, make_contiguous, transfer
from normdispatch.autograd.nested import Graph, gradients_of
from normdispatch.dispatch.arguments import SYMBOLIC, is_symbolic
from normdispatch.dispatch.contract import Call, TensorSpec
from normdispatch.dispatch.health import put_bounded
from normdispatch.dispatch.op import Description, Function, size_bucket
from normdispatch.dtypes import FLOATS, HALVES
from normdispatch.ops.primitives import cast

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

    def describe(self, inputs: Specs, device: Device, *given: tuple[str, type, Any]) -> Description:
        for name, _, value in given:
            if isinstance(value, Tensor) or is_traced(value):
                raise TypeError(f"{name} is keyword-only, and so an option. To pass a tensor, make it positional")
            try:
                hash(value)
            except TypeError:
                raise TypeError(f"the option {name} must be hashable or a list, not {type(value).__name__}") from None
        options = {name: default for name, default in self.defaults.items() if name not in self.inputs}
        changed = {name: value for name, _, value in given if not _is_default(value, options[name])}
        outputs = {} if device is SYMBOLIC else self.outputs(inputs, changed)
        is_mixed = len({spec.dtype for spec in inputs.values() if spec.dtype in FLOATS}) > 1
        return Description(outputs, options | changed, {"mixed_dtypes": is_mixed})

    def outputs(self, inputs: Specs, options: Options) -> dict[str, TensorSpec]:
        typed = sorted((name, type(value), value) for name, value in options.items())
        key = (*((name, *spec[:2]) for name, spec in inputs.items()), *typed)
        if (outputs := self._outputs.get(key)) is None:
            specs = call_isolated(None, True, lambda: self._traced(inputs, options) or self._tried(inputs, options))
            names = ["the result"] if len(specs) == 1 else [f"result {index}" for index in range(len(specs))]
            self._check_rows(inputs, outputs := dict(zip(names, specs, strict=True)))
            put_bounded(self._outputs, key, outputs)
        return outputs

    def _traced(self, inputs: Specs, options: Options) -> list[TensorSpec] | None:
        """Tracing needs no kernel and no memory. It fails on a function that reads values or holds eager tensors."""

        def specs_of(*values: Tensor) -> list[TensorSpec]:
            results = self.results(dict(zip(inputs, values, strict=True)), options)
            return [TensorSpec(tuple(it.shape), tensor_dtype(it)) for it in results]

        try:
            specs = trace(specs_of, [(list(spec.shape), spec.dtype) for spec in inputs.values()])
        except Exception:
            return None
        return None if any(size < 0 for spec in specs for size in spec.shape) else specs

    def _tried(self, inputs: Specs, options: Options) -> list[TensorSpec]:
        """The function's own error for arguments that it cannot take comes from here."""
        tensors = {
            name: from_values(np.full(shape, 0.5 * (dtype in FLOATS)), _widened(dtype), host_place())
            for name, (shape, dtype, _) in inputs.items()
        }
        results = self.results(tensors, options)
        if not all(result.stop_gradient for result in results):
            raise TypeError(f"{self.name} uses a trainable tensor that is not an argument, which would get no gradient")
        floats = [spec.dtype for spec in inputs.values() if spec.dtype in FLOATS]
        narrowed = {"float32": floats[0]} if floats and floats[0] in HALVES else {}
        return [TensorSpec(tuple(it.shape), narrowed.get(tensor_dtype(it), tensor_dtype(it))) for it in results]

    def _check_rows(self, inputs: Specs, outputs: Specs) -> None:
        shapes = [inputs[name].shape[:-1] for name in self.independent_rows if name in inputs]
        for name, spec in outputs.items() if shapes else ():
            if not spec.shape or spec.shape[:-1] != np.broadcast_shapes(*shapes):
                raise ValueError(
                    f"{self.name} declares independent_rows, but {name} has shape {list(spec.shape)}, "
                    f"which is not a row for each of the {list(np.broadcast_shapes(*shapes))} rows of its inputs"
                )

    def call_class(self, call: Call) -> object:
        shapes = [(*map(size_bucket, spec.shape[:-1]), *spec.shape[-1:]) for spec in call.inputs.values()]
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
        specs = {name: TensorSpec(tuple(t.shape), tensor_dtype(t)) for name, t in tensors.items()}
        copies = {name: cast(transfer(t, host_place()), _widened(specs[name].dtype)) for name, t in tensors.items()}
        pairs = zip(self.results(copies, options), self.outputs(specs, options).values(), strict=True)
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


def _is_default(value: Any, default: Any) -> bool:
    return bool(value == (tuple(default) if isinstance(default, list) else default))


def _widened(dtype: str) -> str:
    return "float32" if dtype in HALVES else dtype


def _overlap(result: Tensor, other: Tensor) -> bool:
    return bool(
        other.data_ptr() <= result.data_ptr() < other.data_ptr() + math.prod(other.shape) * other.element_size()
    )
