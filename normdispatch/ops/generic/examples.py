"""The cases of a user's op, which are made from its examples in every float dtype."""

from __future__ import annotations

import inspect
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from paddle import Tensor

from normdispatch._paddle.devices import host_place
from normdispatch._paddle.tensors import from_values, tensor_dtype
from normdispatch.dispatch.contract import TensorSpec
from normdispatch.dispatch.op import Function
from normdispatch.dtypes import FLOATS, Array, round_values, widen
from normdispatch.ops.case import Arrays, Expected, Suite
from normdispatch.ops.estimates import Estimate
from normdispatch.ops.generic.function import PlainFunction
from normdispatch.ops.generic.reference import estimate_gradients, estimate_results

# The tolerances are for an op of a few roundings, and nothing is known of how many a user's function makes.
_ROUNDINGS = 4


@dataclass(frozen=True)
class Case:
    op: str
    name: str
    dtype: str
    plain: PlainFunction
    values: dict[str, tuple[Array, str | None]]  # A dtype of None stands for the case's.
    options: dict[str, Any]
    trainable: tuple[str, ...]
    unaligned: bool = False

    @property
    def dtypes(self) -> dict[str, str]:
        return {name: dtype or self.dtype for name, (_, dtype) in self.values.items()}

    def arrays(self) -> dict[str, Array]:
        return {name: it if dtype else round_values(it, self.dtype) for name, (it, dtype) in self.values.items()}

    def expected_forward(self, arrays: Arrays) -> dict[str, Expected]:
        tensors = {name: from_values(values, self.dtypes[name], host_place()) for name, values in arrays.items()}
        outputs = self.plain.outputs(tensors, self.options)
        estimates = estimate_results(self.plain, self._specs, self.options, arrays)
        if any(np.isnan(estimate.value).any() for estimate in estimates):
            raise ValueError(f"the function itself gives NaN for {self.name}; give that example values, not a shape")
        return {name: self._expected(it, spec) for (name, spec), it in zip(outputs.items(), estimates, strict=True)}

    def expected_backward(self, arrays: Arrays, outputs: Arrays, grads: Arrays) -> dict[str, Expected]:
        estimates = estimate_gradients(self.plain, self._specs, self.options, arrays, list(grads.values()))
        return {name: self._expected(it, self._specs[name]) for name, it in estimates.items()}

    @property
    def _specs(self) -> dict[str, TensorSpec]:
        return {n: TensorSpec(it.shape, self.dtypes[n], n in self.trainable) for n, (it, _) in self.values.items()}

    def _expected(self, estimate: Estimate, spec: TensorSpec) -> Expected:
        return Expected(estimate.value, _ROUNDINGS * estimate.scale, spec.dtype, self.dtype)


def checked_examples(examples: Any, signature: inspect.Signature) -> list[Any]:
    """Functions are called only when a check needs their arguments."""
    listed = list(examples) if isinstance(examples, (list, tuple)) else [examples]
    for example in listed:
        if isinstance(example, Mapping):
            _arguments(example, signature)
        elif not callable(example):
            raise TypeError(f"examples takes dicts of shapes, or functions that make arguments, not {example!r}")
    return listed


def suite_of(
    op: str, public: Function, plain: PlainFunction, examples: Sequence[Any], signature: inspect.Signature
) -> Suite:
    cases = []
    for number, example in enumerate(examples, 1):
        given = _arguments(example() if callable(example) else example, signature)
        values = {name: _values(name, given.pop(name)) for name in plain.inputs if given.get(name) is not None}
        options = {
            name: tuple(it) if type(it) is list else it for name, it in given.items() if name not in plain.inputs
        }
        floats = tuple(name for name, (_, dtype) in values.items() if dtype is None)
        patterns = {"": floats, "_inference": ()}
        if len(floats) > 1:
            patterns |= {f"_frozen_{name.lower()}": tuple(it for it in floats if it != name) for name in floats}
        first = Case(op, f"example{number}", FLOATS[0], plain, values, options, floats)
        cases += [
            replace(first, name=first.name + suffix, dtype=dtype, trainable=trainable)
            for dtype in FLOATS
            for suffix, trainable in patterns.items()
        ]
    return Suite(op, public, cases, tuple(dict.fromkeys(case.name for case in cases)), cases[0], cases[0])


def _arguments(example: Any, signature: inspect.Signature) -> dict[str, Any]:
    try:
        if isinstance(example, Mapping):
            given = signature.bind(**example).arguments
        else:
            given = signature.bind(*(example if isinstance(example, (tuple, list)) else [example])).arguments
    except TypeError as error:
        raise TypeError(f"examples: one does not fit the function's parameters: {error}") from None
    for name, value in given.items():
        is_option = signature.parameters[name].kind == inspect.Parameter.KEYWORD_ONLY
        is_shape = isinstance(value, (list, tuple)) and all(isinstance(size, int) and size > 0 for size in value)
        if not (is_option or is_shape or value is None or isinstance(value, (Tensor, np.ndarray))):
            raise TypeError(f"examples: {name} must be a shape of positive sizes, a tensor or an array, not {value!r}")
    return dict(given)


def _values(name: str, given: Any) -> tuple[Array, str | None]:
    if isinstance(given, (list, tuple)):
        return np.asarray(np.random.default_rng(zlib.crc32(name.encode())).standard_normal(given)), None
    dtype, array = (tensor_dtype(given), given.numpy()) if isinstance(given, Tensor) else (given.dtype.name, given)
    return widen(np.asarray(array)), None if dtype in FLOATS else dtype
