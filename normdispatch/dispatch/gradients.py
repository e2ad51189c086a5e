"""Give a kernel's results a backward function, using only Paddle's own graph nodes.

PyLayer will not do: a second backward through it crashes, and paddle.grad on some of its inputs raises.
So a few native nodes are built over one-element CPU tensors, and hooks carry the real gradients past them:

    inputs -> stand-ins -----------------------> product -> carriers -----------------------> results
              (hooks give the real gradients)               (hooks take the real gradients)
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from normdispatch.dispatch import paddle_private as private
from normdispatch.dispatch.dtypes import narrow
from normdispatch.dispatch.op import Tensors
from normdispatch.dispatch.tensors import zeros

# (gradients of the outputs in use, saved tensors, create_graph) -> a gradient for each trainable input
Backward = Callable[[Tensors, Tensors, bool], Tensors]


@functools.cache
def _scalar(dtype: str) -> Tensor:
    return private.wrap_array(narrow(np.zeros(1), dtype))


def _stand_in(tensor: Tensor, dtype: str) -> Tensor:
    """One element with the tensor's history, which does not keep the tensor's memory alive."""
    stand_in = private.view(tensor)
    private.replace_storage(stand_in, _scalar(dtype))
    return stand_in


class _Input(NamedTuple):
    history: Tensor
    shape: Sequence[int]
    dtype: str


class _Kept(NamedTuple):
    """All that is released when Paddle frees this part of the graph."""

    backward: Backward
    inputs: dict[str, _Input]
    store: Any
    saved: list[tuple[str, weakref.ref[Tensor], int]]  # name, the tensor as stored, its version then


class _Node:
    __slots__ = ("input_grads", "kept", "output_grads", "output_names", "running", "token")

    def __init__(self, kept: _Kept, output_names: Sequence[str]) -> None:
        self.kept = [kept]
        self.output_names = output_names
        self.token: object = None
        self.running: tuple[_Kept, dict[str, Tensor]] | None = None
        self.output_grads: dict[str, Tensor] = {}
        self.input_grads: dict[str, Tensor] = {}

    def take_output_grad(self, name: str, dtype: str, grad: Tensor) -> Tensor:
        if len(self.output_names) == 1:
            self._begin()
            placeholder = _scalar(dtype)
        else:
            # One bit each, so that their sum tells which outputs have a gradient in this pass.
            placeholder = private.wrap_array(narrow(np.full(1, 1 << self.output_names.index(name)), dtype))
        if private.is_on_host(grad):
            self.output_grads[name] = grad
        else:
            self.output_grads[name] = private.view(grad)
            private.overwrite_storage(grad, placeholder)  # Paddle refuses a hook that changes the place
        return placeholder

    def gather_output_grads(self, placeholders: Tensor) -> None:
        """Drop any gradient that an aborted pass left behind."""
        bits = int(placeholders.item())
        self.output_grads = {n: self.output_grads[n] for i, n in enumerate(self.output_names) if bits >> i & 1}
        self._begin()

    def _begin(self) -> None:
        """Take the saved tensors now: Paddle frees the product, and so them, before the inputs' hooks run."""
        if not self.kept:
            raise RuntimeError("backward ran twice through a freed graph; pass retain_graph=True the first time")
        self.running = self.kept[0], _unpack(self.kept[0])

    def give_input_grad(self, name: str, placeholder: Tensor) -> Tensor:
        if self.running is not None:
            (kept, saved), grads = self.running, self.output_grads
            self.running, self.output_grads = None, {}
            # The grad mode is always on in a hook, but the multiplies are traced only under create_graph.
            create_graph = not placeholder.stop_gradient and placeholder.grad_fn is not None
            if create_graph:
                saved = _with_history(kept, saved, self.output_names)
            self.input_grads = dict(kept.backward(grads, saved, create_graph))
        grad = self.input_grads.pop(name)
        if not private.is_on_host(grad):
            private.overwrite_storage(placeholder, grad)
        return grad


def _unpack(kept: _Kept) -> dict[str, Tensor]:
    tensors = {}
    for (name, stored, version), tensor in zip(kept.saved, kept.store.saved_tensor() or (), strict=True):
        # What a saved-tensor hook gives back is another tensor, with a version of its own.
        if tensor.inplace_version != version and tensor is stored():
            raise RuntimeError(f"{name}, which backward needs, was changed in place after the forward call")
        tensors[name] = tensor
    return tensors


def _with_history(kept: _Kept, saved: Tensors, output_names: Sequence[str]) -> dict[str, Tensor]:
    """Put the saved tensors back into the graph, so that backward can itself be differentiated."""
    saved_outputs = {name: saved[name] for name in output_names if name in saved}
    inputs = {}
    for name, (history, shape, dtype) in kept.inputs.items():
        if name in saved or saved_outputs:
            inputs[name] = history
            if not history.is_leaf:
                storage = saved[name] if name in saved else zeros(shape, dtype, next(iter(saved.values())).place)
                private.replace_storage(history, storage)
    # An output gets a new node, since holding on to its own would be a cycle that nothing can collect.
    outputs = attach(saved_outputs, inputs, saved, kept.backward) if saved_outputs else {}
    return {name: outputs.get(name, inputs.get(name, tensor)) for name, tensor in saved.items()}


def attach(outputs: Tensors, trainable: Tensors, saved: Tensors, backward: Backward) -> dict[str, Tensor]:
    """Return `outputs` as functions of `trainable`. All are non-empty, and their names are distinct."""
    with private.Isolated(None, grad=False):  # a pack hook can leave the grad mode changed
        detached = {name: tensor.detach() for name, tensor in saved.items()}
        versions = [(name, weakref.ref(tensor), tensor.inplace_version) for name, tensor in detached.items()]
        store = private.new_saved_tensor_store()
        store.save_for_backward(*detached.values())
    with private.Isolated(None, grad=True):
        inputs = {}
        for name, tensor in trainable.items():
            dtype = private.tensor_dtype(tensor)
            # Holding any but a leaf could make a cycle, if it is later changed in place.
            history = tensor if tensor.is_leaf else _stand_in(tensor, dtype)
            inputs[name] = _Input(history, tensor.shape, dtype)
        node = _Node(_Kept(backward, inputs, store, versions), tuple(outputs))
        join = _join(node, trainable, inputs)
        if len(outputs) > 1:
            private.add_grad_hook(join, node.gather_output_grads)
        return {name: _carry(node, join, name, output, len(outputs) > 1) for name, output in outputs.items()}


def _join(node: _Node, trainable: Tensors, inputs: Mapping[str, _Input]) -> Tensor:
    factors = []
    for name, tensor in trainable.items():
        dtype = inputs[name].dtype
        stand_in = _stand_in(tensor, dtype)
        private.add_grad_hook(stand_in, functools.partial(node.give_input_grad, name))
        factors.append(stand_in if dtype == "float32" else private.cast(stand_in, paddle.float32))

    if len(factors) == 1:
        factors.append(_scalar("float32").detach())
        factors[1].stop_gradient = False  # so that backward is traced under create_graph

    # The last multiply saves its operand, so this array dies exactly when Paddle frees this part of the graph.
    array = np.zeros(1, np.float32)
    private.replace_storage(factors[-1], private.wrap_array(array))
    join = functools.reduce(private.multiply, factors)
    alive = weakref.ref(array)
    del array, factors, stand_in
    if (survivor := alive()) is not None:  # otherwise saved-tensor hooks are in charge of what is kept
        # The callback clears the list without a Python frame, in which a pending Ctrl-C would be raised and lost.
        node.token = weakref.ref(survivor, functools.partial(next, map(list.clear, [node.kept])))
    return join


def _carry(node: _Node, join: Tensor, name: str, output: Tensor, shared: bool) -> Tensor:
    dtype = private.tensor_dtype(output)
    carrier = join
    if dtype != "float32":
        carrier = private.cast(join, output.dtype)
    elif shared:
        carrier = private.view(join)
    private.replace_storage(carrier, output)
    private.add_grad_hook(carrier, functools.partial(node.take_output_grad, name, dtype))
    return private.view(carrier)  # users' hooks go on this view, and see the true gradient


def self_test() -> bool:
    """Whether this Paddle release still behaves as `attach` needs it to."""

    def square_backward(grads: Tensors, saved: Tensors, create_graph: bool) -> Tensors:
        with private.Isolated(None, grad=create_graph):
            return {"x": 2 * saved["x"] * grads["y"]}

    try:
        with private.Isolated(None, grad=True):
            x = private.wrap_array(np.array([3.0, 4.0]))
            squared = x * x
            x.stop_gradient = False
            y = attach({"y": squared}, {"x": x}, {"x": x}, square_backward)["y"]
            (first,) = paddle.grad(y, x, create_graph=True)
            (second,) = paddle.grad(first, x)
            return bool(first.tolist() == [6, 8] and second.tolist() == [2, 2])
    except Exception:
        return False


_TESTED_RELEASES = ("3.0.", "3.1.", "3.2.", "3.3.")

# Decided now, since the first call may come inside a recompute, which must not see a backward of ours.
CAN_ATTACH = paddle.__version__.startswith(_TESTED_RELEASES) or self_test()
