"""Give a kernel's results a backward function, using only Paddle's own graph nodes.

PyLayer will not do: a second backward through it crashes, and paddle.grad on some of its inputs raises.
So a few native nodes are built over one-element CPU tensors, and hooks carry the real gradients past them:

    inputs -> stand-ins -----------------------> product -> carriers -----------------------> results
              (hooks give the real gradients)               (hooks take the real gradients)
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Sequence

import numpy as np
import paddle
from paddle import Tensor

from normdispatch.dispatch import paddle_private as private
from normdispatch.dispatch.dtypes import narrow
from normdispatch.dispatch.op import Tensors
from normdispatch.dispatch.paddle_private import add_grad_hook, lend_storage, reshape, tensor_dtype
from normdispatch.dispatch.tensors import zeros

# (gradients of the outputs in use, saved tensors, create_graph) -> a gradient for each trainable input
Backward = Callable[[Tensors, Tensors, bool], Tensors]


@functools.cache
def _scalar(dtype: str) -> Tensor:
    return private.wrap_array(narrow(np.zeros(1), dtype))


class _Kept:
    """All that is released when Paddle frees this part of the graph."""

    __slots__ = ("backward", "inputs", "saved", "store")

    def __init__(self, backward: Backward, saved: Tensors) -> None:
        self.backward = backward
        self.inputs: list[tuple[str, Tensor, Sequence[int], str]] = []  # name, history, shape, dtype
        self.saved: list[tuple[str, weakref.ref[Tensor], int]] = []  # name, the tensor as stored, its version then
        detached = []
        for name, tensor in saved.items():
            detached.append(stored := tensor.detach())
            self.saved.append((name, weakref.ref(stored), private.version(stored)))
        self.store = private.new_saved_tensor_store()
        self.store.save_for_backward(*detached)

    def unpack(self) -> dict[str, Tensor]:
        tensors = {}
        for (name, stored, version), tensor in zip(self.saved, self.store.saved_tensor() or (), strict=True):
            # What a saved-tensor hook gives back is another tensor, with a version of its own.
            if private.version(tensor) != version and tensor is stored():
                raise RuntimeError(f"{name}, which backward needs, was changed in place after the forward call")
            tensors[name] = tensor
        return tensors

    def with_history(self, saved: Tensors, output_names: Sequence[str]) -> dict[str, Tensor]:
        """Put the saved tensors back into the graph, so that backward can itself be differentiated."""
        saved_outputs = {name: saved[name] for name in output_names if name in saved}
        inputs = {}
        for name, history, shape, dtype in self.inputs:
            if name in saved or saved_outputs:
                inputs[name] = history
                if not history.is_leaf:
                    place = next(iter(saved.values())).place
                    lend_storage(saved[name] if name in saved else zeros(shape, dtype, place), history)
        # An output gets a new node, since holding on to its own would be a cycle that nothing can collect.
        outputs = attach(saved_outputs, inputs, saved, self.backward) if saved_outputs else {}
        return {name: outputs.get(name, inputs.get(name, tensor)) for name, tensor in saved.items()}


class _Node:
    __slots__ = ("input_grads", "kept", "output_grads", "output_names", "running", "token")
    token: object
    input_grads: dict[str, Tensor]

    def __init__(self, kept: _Kept, output_names: Sequence[str]) -> None:
        self.output_names = output_names
        self.kept = [kept]
        self.running: tuple[_Kept, dict[str, Tensor]] | None = None
        self.output_grads: dict[str, Tensor] = {}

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
        self.running = self.kept[0], self.kept[0].unpack()

    def give_input_grad(self, name: str, placeholder: Tensor) -> Tensor:
        if self.running is not None:
            (kept, saved), grads = self.running, self.output_grads
            self.running, self.output_grads = None, {}
            # The grad mode in a hook is the caller's, but the multiplies are traced only under create_graph.
            create_graph = not (placeholder.stop_gradient or placeholder.is_leaf)  # reading grad_fn would leak it
            if create_graph:
                saved = kept.with_history(saved, self.output_names)
            self.input_grads = dict(kept.backward(grads, saved, create_graph))
            if create_graph:
                private.add_final_hook(functools.partial(_drop_unclaimed, self.input_grads, id(sys._getframe(1))))
        grad = self.input_grads.pop(name)
        if not private.is_on_host(grad):
            private.overwrite_storage(placeholder, grad)
        return grad


def _drop_unclaimed(input_grads: dict[str, Tensor], caller: int) -> None:
    """paddle.grad may want only some. The graphs of the rest lead back to their node, which would never be freed."""
    if id(sys._getframe(1)) == caller:  # and not the caller of a nested backward
        input_grads.clear()


def attach(outputs: Tensors, trainable: Tensors, saved: Tensors, backward: Backward) -> dict[str, Tensor]:
    """Return `outputs` as functions of `trainable`. All are non-empty, and their names are distinct."""
    return private.call_isolated(None, False, _build_nodes, outputs, trainable, saved, backward)


def _build_nodes(outputs: Tensors, trainable: Tensors, saved: Tensors, backward: Backward) -> dict[str, Tensor]:
    kept = _Kept(backward, saved)
    node, shared = _Node(kept, tuple(outputs)), len(outputs) > 1
    private.set_grad_enabled(True)  # only now, since a pack hook can leave it changed
    join = _join(node, kept, trainable)
    if shared:
        add_grad_hook(join, node.gather_output_grads)
    return {name: _carry(node, join, name, output, shared) for name, output in outputs.items()}


def _stand_in(tensor: Tensor, shape: list[int], dtype: str) -> Tensor:
    """One element with the tensor's history, which does not keep the tensor's memory alive."""
    stand_in = reshape(tensor, shape)
    lend_storage(_scalar(dtype), stand_in)
    return stand_in


def _join(node: _Node, kept: _Kept, trainable: Tensors) -> Tensor:
    factors = []
    for name, tensor in trainable.items():
        shape, dtype = tensor.shape, tensor_dtype(tensor)
        # Holding any but a leaf could make a cycle, if it is later changed in place.
        kept.inputs.append((name, tensor if tensor.is_leaf else _stand_in(tensor, shape, dtype), shape, dtype))
        stand_in = _stand_in(tensor, shape, dtype)
        add_grad_hook(stand_in, functools.partial(node.give_input_grad, name))
        factors.append(stand_in if dtype == "float32" else private.cast(stand_in, paddle.float32))

    if len(factors) == 1:
        factors.append(_scalar("float32").detach())
        factors[1].stop_gradient = False  # so that backward is traced under create_graph

    # The last multiply saves its operand, so this array dies when Paddle frees this part of the graph. It must not own
    # what is kept: a saved-tensor hook may hold it, and what is kept holds that hook, where no collector can see.
    array = np.zeros(1, np.float32)
    lend_storage(private.wrap_array(array), factors[-1])
    join = functools.reduce(private.multiply, factors)
    alive = weakref.ref(array)
    del array, factors, stand_in
    if (survivor := alive()) is not None:  # otherwise saved-tensor hooks are in charge of what is kept
        # The callback clears the list without a Python frame, in which a pending Ctrl-C would be raised and lost.
        node.token = weakref.ref(survivor, functools.partial(next, map(list.clear, [node.kept])))
    return join


def _carry(node: _Node, join: Tensor, name: str, output: Tensor, shared: bool) -> Tensor:
    dtype = tensor_dtype(output)
    carrier = join
    if dtype != "float32":
        carrier = private.cast(join, output.dtype)
    elif shared:
        carrier = private.view(join)
    lend_storage(output, carrier)
    add_grad_hook(carrier, functools.partial(node.take_output_grad, name, dtype))
    return reshape(carrier, output.shape)  # users' hooks go on this view, and see the true gradient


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
