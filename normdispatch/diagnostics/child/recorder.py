"""Records a digest of each output, gradient and update in the user's process."""

from __future__ import annotations

import collections
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from normdispatch._paddle.devices import CPU
from normdispatch._paddle.kernels import parameters_of
from normdispatch._paddle.tensors import is_allocated, tensor_dtype
from normdispatch.diagnostics.channel import send
from normdispatch.diagnostics.child.observer import (
    PREDICTOR,
    SOME_DEVICE,
    Observer,
    digest_of,
    is_dense,
    tensors_among,
    tensors_in,
    values_of,
)
from normdispatch.diagnostics.records import (
    GRADIENT,
    INPUT_GRADIENT,
    OUTPUT,
    READ,
    UPDATE,
    Key,
    nudged,
)
from normdispatch.dispatch.contract import BACKWARD
from normdispatch.dtypes import FLOATS, Array, narrow
from normdispatch.errors import printable


class Recorder(Observer):
    def __init__(self, nudge: int) -> None:
        super().__init__()
        self._nudge = nudge
        self._reads: collections.Counter[str] = collections.Counter()
        self._parameters: dict[int, tuple[Tensor, str, str]] = {}
        self._last_output_id = 0

    def layer_call(self, call: Any, layer: Any, arguments: Any, keywords: Any) -> Any:
        if isinstance(owner := getattr(layer, "class_instance", None), paddle.nn.Layer):
            self._name_of(owner)
        name, is_tracked = self._name_of(layer), paddle.is_grad_enabled()
        # A static program leaves its results on the CPU if its last kernel ran there.
        for _, tensor in tensors_in([arguments, keywords]) if self.is_outside_layers else ():
            self._note_device(tensor)
        with self._running(name):
            result = call(layer, *arguments, **keywords)
            self._record_all(name, OUTPUT, result)
            # Hooks run in the order of their making, so a gradient that layers share goes to the innermost.
            for path, tensor in tensors_among(arguments) if is_tracked else ():
                self._on_gradient(tensor, functools.partial(self._record, name, INPUT_GRADIENT, path))
            for _, tensor in tensors_in(result) if is_tracked else ():
                if isinstance(tensor, Tensor) and id(tensor) != self._last_output_id:
                    self._on_gradient(tensor, lambda _: send("at", (name, BACKWARD)))
                    self._last_output_id = id(tensor)
        return result

    def backward(self, call: Any, loss: Any, arguments: Any, keywords: Any) -> Any:
        if self.is_outside_layers:
            self._record("the loss", READ, "", loss)
        return super().backward(call, loss, arguments, keywords)

    def optimizer_step(self, call: Any, optimizer: Any, arguments: Any, keywords: Any) -> Any:
        with self._busy():
            trained = [it for it in parameters_of(optimizer) if it.grad is not None and is_allocated(it)]
            before = [(values_of(it), values_of(it.grad) if _is_readable(it.grad) else None) for it in trained]
        result = super().optimizer_step(call, optimizer, arguments, keywords)
        largest = max((_root_mean_square(grad) for _, grad in before if grad is not None), default=0.0)
        for index, (parameter, (values, grad)) in enumerate(zip(trained, before, strict=True)):
            _, layer, name = self._parameters.get(id(parameter), (None, type(optimizer).__name__, f"parameter {index}"))
            with self._busy(), np.errstate(all="ignore"):
                update = values_of(parameter) - values
                if grad is not None and largest:
                    # Adam makes a whole step of a gradient that is mere rounding, so those steps count for little.
                    update *= grad**2 / (grad**2 + max(_root_mean_square(grad) / 1e2, largest / 1e4) ** 2)
            self._record(layer, UPDATE, name, update)
        return result

    def executor_run(self, call: Any, executor: Any, arguments: Any, keywords: Any) -> Any:
        send("devices", {CPU if isinstance(executor.place, paddle.CPUPlace) else SOME_DEVICE: None})
        with self._running("the executor"):
            result = call(executor, *arguments, **keywords)
            self._record_all("the executor", OUTPUT, result)
        return result

    def read(self, tensor: Tensor, most_times: int) -> None:
        frame: Any = sys._getframe()
        while frame.f_back and frame.f_globals.get("__name__", "").startswith(("paddle.", "normdispatch.", "numpy.")):
            frame = frame.f_back
        line = printable(f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}")
        self._reads[line] += 1
        if self._reads[line] <= most_times:
            self._record(line, READ, "", tensor)

    def _predicted(self, predictor: Any, arguments: list[Any], outputs: list[Any]) -> None:
        for path, output in tensors_among(outputs):
            self._record(PREDICTOR, OUTPUT, path, values_of(output).astype(np.float32))

    def _meet(self, layer: paddle.nn.Layer, name: str) -> None:
        for own_name, parameter in layer.named_parameters(include_sublayers=False):
            if id(parameter) in self._parameters or not isinstance(parameter, Tensor):
                continue
            self._parameters[id(parameter)] = parameter, name, printable(own_name)
            self._note_device(parameter)
            self._on_gradient(parameter, functools.partial(self._record, name, GRADIENT, printable(own_name)))
            if self._nudge and _is_readable(parameter) and (dtype := tensor_dtype(parameter)) in FLOATS:
                with self._busy():
                    parameter.set_value(narrow(nudged(values_of(parameter), dtype, self._nudge), dtype))

    def _on_gradient(self, tensor: Any, action: Callable[[Tensor], None]) -> None:
        if isinstance(tensor, Tensor) and not tensor.stop_gradient and tensor.is_dense():
            tensor.register_hook(lambda gradient: None if gradient is None else action(gradient))

    def _record_all(self, layer: str, kind: str, value: Any) -> None:
        for path, tensor in tensors_in(value):
            self._record(layer, kind, path, tensor)

    def _record(self, layer: str, kind: str, name: str, tensor: Any) -> None:
        if is_dense(tensor):
            with self._busy():
                self._note_device(tensor)
                send("record", (Key(layer, kind, name), digest_of(tensor)))


def _is_readable(tensor: Tensor) -> bool:
    return is_dense(tensor) and is_allocated(tensor)


def _root_mean_square(values: Array) -> float:
    return float(np.sqrt(np.mean(np.nan_to_num(values, posinf=0, neginf=0) ** 2))) if values.size else 0.0
