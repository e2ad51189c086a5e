"""Records a digest of each output, gradient and update in the user's process, and tells the parent what is running."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from normdispatch._paddle.devices import device_at
from normdispatch._paddle.kernels import parameters_of
from normdispatch._paddle.tensors import is_allocated, tensor_dtype
from normdispatch.diagnostics.doctor.records import (
    GRADIENT,
    INPUT_GRADIENT,
    OPTIMIZER,
    OUTPUT,
    READ,
    UPDATE,
    Digest,
    Key,
    digest,
    nudged,
)
from normdispatch.dispatch.contract import BACKWARD, FORWARD
from normdispatch.dtypes import FLOATS, Array, narrow, widen
from normdispatch.errors import printable

Send = Callable[[str, Any], None]
PREDICTOR = "the predictor"
# This is any device but the CPU, for a predictor that does not say which.
SOME_DEVICE = "?"


def tensors_in(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, Tensor | np.ndarray):
        yield path, value
    elif isinstance(value, Mapping | list | tuple) or (dataclasses.is_dataclass(value) and hasattr(value, "__dict__")):
        items = value.items() if isinstance(value, Mapping) else None
        for key, item in items or (enumerate(value) if isinstance(value, list | tuple) else vars(value).items()):
            yield from tensors_in(item, f"{path}[{printable(key)}]")


def values_of(tensor: Any) -> Array:
    stored = tensor.numpy() if isinstance(tensor, Tensor) else tensor
    return widen(np.stack([stored.real, stored.imag]) if np.iscomplexobj(stored) else stored)


def digest_of(tensor: Any) -> Digest | None:
    if isinstance(tensor, Tensor):
        return digest(values_of(tensor), tensor_dtype(tensor)) if is_allocated(tensor) else None
    return digest(values_of(tensor), "bfloat16" if tensor.dtype == np.uint16 else tensor.dtype.name)


def is_dense(tensor: Any) -> bool:
    return tensor.dtype.kind in "biufc" if isinstance(tensor, np.ndarray) else bool(tensor.is_dense())


class _Thread(threading.local):
    def __init__(self) -> None:
        self.layers: list[str] = []
        self.is_busy = False
        self.phase = FORWARD


class Observer:
    """Follows which layer is running. Each method takes one of Paddle's calls, and makes it."""

    def __init__(self, send: Send) -> None:
        self._send, self._thread = send, _Thread()
        self._names: dict[int, tuple[weakref.ref[Any], str]] = {}
        self._configs: dict[int, Any] = {}

    @property
    def is_busy(self) -> bool:
        """Return whether the call is our own, and not the script's."""
        return self._thread.is_busy

    @property
    def is_outside_layers(self) -> bool:
        return not self._thread.layers

    def layer_call(self, call: Any, layer: Any, arguments: Any, keywords: Any) -> Any:
        with self._running(self._name_of(layer)):
            return call(layer, *arguments, **keywords)

    def backward(self, call: Any, loss: Any, arguments: Any, keywords: Any) -> Any:
        with self._running(None, BACKWARD):
            return call(loss, *arguments, **keywords)

    def optimizer_step(self, call: Any, optimizer: Any, arguments: Any, keywords: Any) -> Any:
        with self._running(type(optimizer).__name__, OPTIMIZER):
            return call(optimizer, *arguments, **keywords)

    def create_predictor(self, call: Any, config: Any, arguments: Any, keywords: Any) -> Any:
        config = keywords.pop("config", config)
        # The predictor takes the config over, and only its summary tells of a plug-in device.
        is_on_device = config.use_gpu() or config.use_xpu() or "custom_device" in config.summary()
        files = config.prog_file(), config.params_file()
        with self._running(PREDICTOR):
            predictor = call(config, *arguments, **keywords)
        self._configs[id(predictor)] = is_on_device, files
        return predictor

    def predictor_run(self, call: Any, predictor: Any, arguments: Any, keywords: Any) -> Any:
        if self._configs.get(id(predictor), [True])[0]:
            self._send("devices", {SOME_DEVICE: None})
        with self._running(PREDICTOR):
            result = call(predictor, *arguments, **keywords)
            with self._busy():
                names = predictor.get_output_names()
                outputs = (
                    result
                    if isinstance(result, list)
                    else [predictor.get_output_handle(name).copy_to_cpu() for name in names]
                )
                self._predicted(predictor, [*arguments, *keywords.values()], list(outputs))
        return result

    def executor_run(self, call: Any, executor: Any, arguments: Any, keywords: Any) -> Any:
        return call(executor, *arguments, **keywords)

    def read(self, tensor: Tensor, most_times: int) -> None:
        """The script is about to read a tensor's values."""

    def _predicted(self, predictor: Any, arguments: list[Any], outputs: list[Any]) -> None:
        raise NotImplementedError

    @contextlib.contextmanager
    def _running(self, name: str | None, phase: str | None = None) -> Iterator[None]:
        """After an exception the parent still has the innermost place."""
        thread = self._thread
        outer_phase, thread.phase = thread.phase, phase or thread.phase
        thread.layers.append(name or "")
        self._send("at", (name, thread.phase))
        try:
            yield
        finally:
            thread.layers.pop()
            thread.phase = outer_phase
        self._send("at", ((thread.layers and thread.layers[-1]) or None, outer_phase))

    @contextlib.contextmanager
    def _busy(self) -> Iterator[None]:
        was_busy, self._thread.is_busy = self._thread.is_busy, True
        try:
            yield
        finally:
            self._thread.is_busy = was_busy

    def _name_of(self, layer: Any) -> str:
        """A layer is named by its path in the first model that it was seen in."""
        if not isinstance(layer, paddle.nn.Layer):
            return printable(getattr(layer, "__qualname__", "to_static"))
        if id(layer) not in self._names or self._names[id(layer)][0]() is not layer:
            for path, sublayer in layer.named_sublayers(type(layer).__name__, include_self=True):
                self._names[id(sublayer)] = weakref.ref(sublayer), printable(path)
                self._meet(sublayer, printable(path))
        return self._names[id(layer)][1]

    def _meet(self, layer: paddle.nn.Layer, name: str) -> None:
        """It is called before a layer first runs."""

    def _note_device(self, tensor: Any) -> None:
        if isinstance(tensor, Tensor) and is_allocated(tensor):
            self._send("devices", {str(device_at(tensor.place)): None})


class Recorder(Observer):
    def __init__(self, send: Send, nudge: int) -> None:
        super().__init__(send)
        self._nudge = nudge
        self._occurrences: collections.Counter[Key] = collections.Counter()
        self._parameters: dict[int, tuple[Tensor, str, str]] = {}
        self._last_output: Callable[[], object] = lambda: None

    def layer_call(self, call: Any, layer: Any, arguments: Any, keywords: Any) -> Any:
        if isinstance(owner := getattr(layer, "class_instance", None), paddle.nn.Layer):
            self._name_of(owner)
        name, is_tracked = self._name_of(layer), paddle.is_grad_enabled()
        with self._running(name):
            result = call(layer, *arguments, **keywords)
            self._record_all(name, OUTPUT, result)
            # Hooks run in the order of their making, so a gradient that layers share goes to the innermost.
            for path, tensor in tensors_in(arguments[0] if len(arguments) == 1 else arguments) if is_tracked else ():
                self._on_gradient(tensor, functools.partial(self._record, name, INPUT_GRADIENT, path))
            for _, tensor in tensors_in(result) if is_tracked else ():
                if isinstance(tensor, Tensor) and id(tensor) != self._last_output():
                    self._on_gradient(tensor, lambda _: self._send("at", (name, BACKWARD)))
                    self._last_output = functools.partial(int, id(tensor))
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
        self._send("devices", {"cpu" if "cpu)" in str(executor.place).lower().split("(")[1:] else SOME_DEVICE: None})
        with self._running("the executor"):
            result = call(executor, *arguments, **keywords)
            self._record_all("the executor", OUTPUT, result)
        return result

    def read(self, tensor: Tensor, most_times: int) -> None:
        frame: Any = sys._getframe()
        while frame.f_back and frame.f_globals.get("__name__", "").startswith(("paddle.", "normdispatch.", "numpy.")):
            frame = frame.f_back
        line = printable(f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}")
        if self._occurrences[Key(line, READ, "")] < most_times:
            self._record(line, READ, "", tensor)

    def _predicted(self, predictor: Any, arguments: list[Any], outputs: list[Any]) -> None:
        for path, output in tensors_in(outputs[0] if len(outputs) == 1 else outputs):
            self._record(PREDICTOR, OUTPUT, path, values_of(output).astype(np.float32))

    def _meet(self, layer: paddle.nn.Layer, name: str) -> None:
        for own_name, parameter in layer.named_parameters(include_sublayers=False):
            if id(parameter) in self._parameters or not isinstance(parameter, Tensor):
                continue
            self._parameters[id(parameter)] = parameter, name, printable(own_name)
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
        if not is_dense(tensor):
            return
        key = Key(layer, kind, name)
        with self._busy():
            self._note_device(tensor)
            self._send("records", {key._replace(occurrence=self._occurrences[key]): digest_of(tensor)})
        self._occurrences[key] += 1


def _is_readable(tensor: Tensor) -> bool:
    return is_dense(tensor) and is_allocated(tensor)


def _root_mean_square(values: Array) -> float:
    return float(np.sqrt(np.mean(np.nan_to_num(values, posinf=0, neginf=0) ** 2))) if values.size else 0.0
