"""Compares each layer with a float32 copy of itself on the CPU. It needs no black list, and names no kernel."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import paddle
from paddle import Tensor
from paddle.base.framework import EagerParamBase

from normdispatch._paddle.devices import call_isolated, default_place, host_place
from normdispatch._paddle.tensors import copy_to, from_values, is_allocated, tensor_dtype
from normdispatch.diagnostics.channel import send
from normdispatch.diagnostics.child.observer import (
    PREDICTOR,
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
    Digest,
    Key,
    Symptom,
    first_difference,
    nudged,
)
from normdispatch.dispatch.contract import BACKWARD, FORWARD
from normdispatch.dtypes import FLOATS
from normdispatch.errors import describe_exception
from normdispatch.testing.findings import RAISES

# A larger layer is checked through its sublayers alone, since its copies could exhaust the memory.
_MOST_PARAMETERS = 2**28


class Replayer(Observer):
    def __init__(self) -> None:
        super().__init__()
        self._seen: set[object] = set()
        self._faulty: set[type] = set()

    def layer_call(self, call: Any, layer: Any, arguments: Any, keywords: Any) -> Any:
        name, inputs = self._name_of(layer), None
        tensors = [it for _, it in tensors_in([arguments, keywords, layer.parameters()])]
        signature = type(layer), layer.training, *((tuple(it.shape), it.dtype) for it in tensors)
        if signature not in self._seen and sum(int(np.prod(it.shape)) for it in layer.parameters()) <= _MOST_PARAMETERS:
            self._seen.add(signature)
            with self._busy(), contextlib.suppress(Exception):  # The layer may write to its inputs.
                inputs = _copied((arguments, keywords), lambda it: copy_to(it, it.place))
        with self._running(name):
            try:
                result = call(layer, *arguments, **keywords)
            except Exception as error:
                if inputs is not None and self._runs_on_host(layer, name, inputs):
                    self._blame(layer, Symptom(RAISES, name, FORWARD, f"it raised {describe_exception(error)}"))
                raise
            for _, tensor in tensors_in(result):
                self._note_device(tensor)
            if inputs is not None:
                with self._busy():
                    self._compare(layer, name, inputs)
        return result

    def _runs_on_host(self, layer: paddle.nn.Layer, name: str, inputs: Any) -> bool:
        with self._busy(), contextlib.suppress(Exception):
            return _on_host(layer, name, inputs, 0, "float32") is not None
        return False

    def _compare(self, layer: paddle.nn.Layer, name: str, inputs: Any) -> None:
        try:
            found = _run(_copied((layer, inputs), Tensor.detach), name, lambda: send("at", (name, BACKWARD)))
        except Exception as error:
            if self._runs_on_host(layer, name, inputs):
                self._blame(layer, Symptom(RAISES, name, BACKWARD, f"it raised {describe_exception(error)}"))
            return
        dtypes = {it.dtype for it in found.values() if it} | {tensor_dtype(it) for it in layer.parameters()}
        coarsest = next((it for it in ("bfloat16", "float16") if it in dtypes), "float32")
        try:
            reference, *nudged_runs = (_on_host(layer, name, inputs, nudge, coarsest) for nudge in (0, 1, -1))
        except Exception:
            send("unchecked", {type(layer).__name__: None})
            return
        reference = {key: it and it._replace(dtype=coarsest) for key, it in reference.items()}
        send("records", dict.fromkeys(list(reference)[:1]))
        if symptom := first_difference(found, reference, nudged_runs):
            self._blame(layer, symptom)

    def _blame(self, layer: paddle.nn.Layer, symptom: Symptom) -> None:
        """A layer that holds a faulty one differs too, and says nothing new."""
        if self._faulty.isdisjoint(map(type, layer.sublayers(include_self=True))):
            self._faulty.add(type(layer))
            send("symptoms", {type(layer).__name__: symptom})

    def _predicted(self, predictor: Any, arguments: list[Any], outputs: list[Any]) -> None:
        names = predictor.get_input_names()
        given = [it.numpy() for it in arguments[0]] if arguments else None
        inputs = given or [predictor.get_input_handle(name).copy_to_cpu() for name in names]
        try:
            config = paddle.inference.Config(*self._model_files[id(predictor)])
            on_host = paddle.inference.create_predictor(config)
            for name, values in zip(names, inputs, strict=True):
                on_host.get_input_handle(name).copy_from_cpu(values)
            on_host.run()
            expected = [on_host.get_output_handle(name).copy_to_cpu() for name in on_host.get_output_names()]
        except Exception:
            send("unchecked", {PREDICTOR: None})
            return
        # A predictor may compute in float16 whatever its outputs are.
        reference = {key: it and it._replace(dtype="float16") for key, it in _digests(PREDICTOR, expected).items()}
        send("records", dict.fromkeys(reference))
        if symptom := first_difference(_digests(PREDICTOR, outputs), reference):
            send("symptoms", {PREDICTOR: symptom})


def _digests(name: str, result: Any) -> dict[Key, Digest | None]:
    return {Key(name, OUTPUT, path): digest_of(it) for path, it in tensors_in(result) if is_dense(it)}


def _copied(value: Any, convert: Callable[[Tensor], Tensor]) -> Any:
    def deepcopy(tensor: Tensor, memo: object) -> Tensor:
        if not is_allocated(tensor):
            return tensor
        converted = convert(tensor)
        converted.stop_gradient = tensor.stop_gradient
        return converted

    with (
        mock.patch.object(Tensor, "__deepcopy__", deepcopy),
        mock.patch.object(EagerParamBase, "__deepcopy__", deepcopy),
    ):
        return copy.deepcopy(value)


def _on_host(layer: paddle.nn.Layer, name: str, inputs: Any, nudge: int, coarsest: str) -> dict[Key, Digest | None]:
    def convert(tensor: Tensor) -> Tensor:
        if (dtype := tensor_dtype(tensor)) not in FLOATS:
            return copy_to(tensor, host_place())
        wide = "float64" if dtype == "float64" else "float32"
        return from_values(nudged(values_of(tensor), coarsest, nudge), wide, host_place())

    default_dtype = paddle.get_default_dtype()
    paddle.set_default_dtype("float64" if default_dtype == "float64" else "float32")
    try:
        with default_place(host_place()):
            run = functools.partial(_run, _copied((layer, inputs), convert), name, lambda: None)
            return call_isolated(None, paddle.is_grad_enabled(), run)
    finally:
        paddle.set_default_dtype(default_dtype)


def _run(call: tuple[paddle.nn.Layer, Any], name: str, before_backward: Callable[[], None]) -> dict[Key, Digest | None]:
    layer, (arguments, keywords) = call
    if next(layer.children(), None) is not None:
        layer.eval()  # Dropout draws other numbers on the CPU, which would hide everything around it.
    leaves = {Key(name, INPUT_GRADIENT, path): it for path, it in tensors_among(arguments)}
    leaves |= {Key(name, GRADIENT, own_name): it for own_name, it in layer.named_parameters()}
    leaves = {key: it for key, it in leaves.items() if isinstance(it, Tensor) and not it.stop_gradient}
    result = layer.forward(*arguments, **keywords)
    records = _digests(name, result)
    outputs = [it for _, it in tensors_in(result) if isinstance(it, Tensor) and not it.stop_gradient]
    outputs = list({id(it): it for it in outputs if tensor_dtype(it) in FLOATS and is_allocated(it)}.values())
    if outputs and leaves and paddle.is_grad_enabled():
        before_backward()
        draws = np.random.default_rng(0)
        seeds = [from_values(draws.integers(-4, 5, it.shape) / 4, tensor_dtype(it), it.place) for it in outputs]
        paddle.autograd.backward(outputs, seeds)
        records |= {key: digest_of(it.grad) for key, it in leaves.items() if it.grad is not None and is_dense(it.grad)}
    return records
