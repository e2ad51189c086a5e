"""Running one case on a device, forward and backward, against its float64 answers."""

from __future__ import annotations

import pkgutil
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from normdispatch._paddle.devices import is_on
from normdispatch._paddle.tensors import is_allocated, shift_by_one_element, tensor_dtype, to_array
from normdispatch.dtypes import Array, narrow, widen
from normdispatch.ops.case import AnyCase, Expected, MismatchError, incoming_gradients, measure_error
from normdispatch.testing.suites import all_suites


class CaseRun:
    """Each direction returns its largest relative error, or raises MismatchError."""

    def __init__(self, case: AnyCase, place: Any = None, flipped: bool = False) -> None:
        """`flipped` reverses every axis of every input, which gives the same call on other values."""
        self._case, self._place, self._flipped = case, place, flipped
        function = all_suites()[case.op].function
        self._function = pkgutil.resolve_name(function) if isinstance(function, str) else function
        self._watched: dict[str, tuple[Tensor, bytes]] = {}
        self._arrays = self._arranged(case.arrays())
        self.inputs = {name: self._tensor(name, array, case.dtypes[name]) for name, array in self._arrays.items()}
        for name in case.trainable:
            self.inputs[name].stop_gradient = False
        self._outputs: dict[str, Tensor] = {}
        self._expected: dict[str, Expected] = {}

    def __str__(self) -> str:
        case = self._case
        tensors = [
            f"{name}: {case.dtypes[name]} {list(array.shape)}{'' if name in case.trainable else ' frozen'}"
            for name, array in self._arrays.items()
        ]
        return f"{case.op}({', '.join([*tensors, *(f'{name}={value!r}' for name, value in case.options.items())])})"

    def call(self) -> tuple[Tensor, ...]:
        result = self._function(**self.inputs, **self._case.options)
        return result if isinstance(result, tuple) else (result,)

    def forward(self) -> float:
        results = self.call()
        with np.errstate(all="ignore"):
            expected = self._case.expected_forward(self._arrays)
        self._expected = {name: it for name, it in expected.items() if name not in self.inputs}
        self._outputs = dict(zip(self._expected, results, strict=True))
        for index, (name, output) in enumerate(self._outputs.items()):
            # A later result may depend on no trainable input. If it does depend on one, that gradient will be wrong.
            may_be_frozen = index and output.stop_gradient
            if not may_be_frozen and output.stop_gradient == (
                bool(self._case.trainable) and "float" in tensor_dtype(output)
            ):
                raise MismatchError(
                    f"{name} is {'cut off from' if output.stop_gradient else 'needlessly in'} the graph"
                )
        found = {name: self._outputs.get(name, self.inputs.get(name)) for name in expected}
        for name in expected:
            self._watched.pop(name, None)
        self.check_unchanged()
        error = max(self._errors("{}", found, expected))
        self._watch(found)
        return error

    def backward(self) -> float:
        """Call this only after `forward`, and for a case with a trainable input."""
        grads = self._arranged(incoming_gradients(self._expected))
        incoming = [self._tensor(f"the gradient of {name}", g, self._expected[name].dtype) for name, g in grads.items()]
        outputs = {name: widen(to_array(output)) for name, output in self._outputs.items()}
        pairs = [(self._outputs[name], grad) for name, grad in zip(grads, incoming, strict=True)]
        paddle.autograd.backward(*map(list, zip(*(it for it in pairs if not it[0].stop_gradient), strict=True)))
        self.check_unchanged()
        for name, tensor in self.inputs.items():
            if name not in self._case.trainable and tensor.grad is not None:
                raise MismatchError(f"{name} is frozen, but got a gradient")
        with np.errstate(all="ignore"):
            expected = self._case.expected_backward(self._arrays, outputs, grads)
        found = {name: self.inputs[name].grad for name in self._case.trainable}
        error = max(self._errors("the gradient of {}", found, expected))
        self._watch({f"the gradient of {name}": grad for name, grad in found.items()})
        return error

    def _watch(self, results: Mapping[str, Any]) -> None:
        self._watched |= {name: (tensor, to_array(tensor).tobytes()) for name, tensor in results.items()}

    def _arranged(self, arrays: dict[str, Array]) -> dict[str, Array]:
        return {name: np.array(np.flip(array)) for name, array in arrays.items()} if self._flipped else arrays

    def _tensor(self, name: str, values: Array, dtype: str) -> Tensor:
        stored = narrow(np.asarray(values), dtype)
        if self._case.unaligned:
            padded = paddle.to_tensor(np.concatenate([stored.ravel()[:1], stored.ravel()]), place=self._place)
            tensor = shift_by_one_element(padded, stored.shape)
        else:
            tensor = paddle.to_tensor(stored, place=self._place)
        self._watched[name] = tensor, stored.tobytes()
        return tensor

    def check_unchanged(self, message: str = "the kernel changed {}, which is an input") -> None:
        for name, (tensor, before) in self._watched.items():
            if not is_allocated(tensor) or to_array(tensor).tobytes() != before:
                raise MismatchError(message.format(name))

    def _errors(self, label: str, found: Mapping[str, Any], expected: Mapping[str, Expected]) -> Iterator[float]:
        place = next(iter(self.inputs.values())).place
        for key, tensor in found.items():
            name, dtype = label.format(key), expected[key].dtype
            if tensor is None or not is_allocated(tensor):
                raise MismatchError(f"{name} is {'missing' if tensor is None else 'unallocated'}")
            if tensor_dtype(tensor) != dtype:
                raise MismatchError(f"{name} is {tensor_dtype(tensor)}, not {dtype}")
            if not is_on(tensor, place):
                raise MismatchError(f"{name} is on {tensor.place}, not on {place}")
            error = measure_error(name, widen(to_array(tensor)), expected[key])
            # The error of a result that the call asks for in another precision says nothing of this one.
            yield error if dtype == self._case.dtype and "round_to" not in self._case.options else 0.0


def run_case(case: AnyCase, place: Any = None) -> None:
    run = CaseRun(case, place)
    run.forward()
    if case.trainable:
        run.backward()
