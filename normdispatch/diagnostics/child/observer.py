"""Follows which layer of the user's script is running, and tells the parent. It also reads the script's tensors."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from normdispatch._paddle.devices import device_at
from normdispatch._paddle.tensors import is_allocated, tensor_dtype
from normdispatch.diagnostics.channel import send, send_error
from normdispatch.diagnostics.records import OPTIMIZER, Digest, digest
from normdispatch.dispatch.contract import BACKWARD, FORWARD
from normdispatch.dtypes import Array, widen
from normdispatch.errors import printable

PREDICTOR = "the predictor"
# This is any device but the CPU, for a predictor that does not say which.
SOME_DEVICE = "?"


def tensors_in(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, Tensor | np.ndarray):
        yield path, value
    elif dataclasses.is_dataclass(value) and hasattr(value, "__dict__"):
        yield from tensors_in(dict(vars(value)), path)
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from tensors_in(item, f"{path}[{printable(key)}]")


def tensors_among(values: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """A lone argument or result needs no index in its path."""
    return tensors_in(values[0] if len(values) == 1 else values)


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

    def __init__(self) -> None:
        self._thread = _Thread()
        self._names: dict[int, tuple[weakref.ref[Any], str]] = {}

    @property
    def is_busy(self) -> bool:
        """Return whether the call is our own, and not the script's."""
        return self._thread.is_busy

    @property
    def is_outside_layers(self) -> bool:
        return not self._thread.layers

    @property
    def is_in_predictor(self) -> bool:
        return PREDICTOR in self._thread.layers

    def layer_call(self, call: Any, layer: Any, arguments: Any, keywords: Any) -> Any:
        with self._running(self._name_of(layer)):
            return call(layer, *arguments, **keywords)

    def backward(self, call: Any, loss: Any, arguments: Any, keywords: Any) -> Any:
        with self._running(None, BACKWARD):
            return call(loss, *arguments, **keywords)

    def optimizer_step(self, call: Any, optimizer: Any, arguments: Any, keywords: Any) -> Any:
        with self._running(type(optimizer).__name__, OPTIMIZER):
            return call(optimizer, *arguments, **keywords)

    def enable_custom_device(self, call: Any, config: Any, arguments: Any, keywords: Any) -> Any:
        """A config cannot be asked for its plug-in device afterwards."""
        send("devices", {SOME_DEVICE: None})
        return call(config, *arguments, **keywords)

    def create_predictor(self, call: Any, config: Any, arguments: Any, keywords: Any) -> Any:
        config = keywords.pop("config", config)
        if config.use_gpu() or config.use_xpu():
            send("devices", {SOME_DEVICE: None})
        with self._running(PREDICTOR):
            return call(config, *arguments, **keywords)

    def predictor_run(self, call: Any, predictor: Any, arguments: Any, keywords: Any) -> Any:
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
        send("at", (name, thread.phase))
        try:
            yield
        except Exception as error:
            if len(thread.layers) == 1:  # The script may catch it, and then end in a way that says nothing.
                send_error(error)
            raise
        finally:
            thread.layers.pop()
            thread.phase = outer_phase
        send("at", ((thread.layers and thread.layers[-1]) or None, outer_phase))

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
            send("devices", {str(device_at(tensor.place)): None})
