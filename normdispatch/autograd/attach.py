"""Give results a backward function, using only Paddle's own graph nodes.

PyLayer will not do: a second backward through it crashes, and paddle.grad on some of its inputs raises.
So a few native nodes are built over one-element CPU tensors, and hooks carry the real gradients past them:

    inputs -> input proxies ----------------> product -> output proxies ---------------> results
              (hooks give the real gradients)            (hooks take the real gradients)

A hook on the product's node would spare the input proxies. But Paddle 3.3 destroys such a hook without the GIL, which
crashes paddle.grad, and reading a tensor's grad_fn leaks its node.
"""

from __future__ import annotations

import functools
import traceback
import weakref
from collections.abc import Callable, Sequence

import numpy as np
import paddle
from paddle import Tensor

from normdispatch._paddle import engine
from normdispatch._paddle.devices import call_isolated, is_on_host, set_grad_enabled
from normdispatch._paddle.engine import add_grad_hook
from normdispatch._paddle.passes import exclude_with, following_passes, running
from normdispatch._paddle.symbols import missing_symbols
from normdispatch._paddle.tensors import (
    Tensors,
    cast,
    contiguous,
    lend_storage,
    multiply,
    overwrite_storage,
    reshape,
    tensor_dtype,
    version,
    view,
    wrap_array,
    zeros,
)
from normdispatch.dtypes import narrow

# It gets the gradients of the outputs in use, the saved tensors and create_graph, and gives each input's gradient.
BackwardFunction = Callable[[Tensors, Tensors, bool], Tensors]


@functools.cache
def placeholder(dtype: str) -> Tensor:
    return wrap_array(narrow(np.zeros(1), dtype))


@functools.cache
def _stand_in_gradient(dtype: str) -> Tensor:
    """It trains, so that Paddle traces the product's backward under create_graph, and a hook can tell."""
    gradient = wrap_array(narrow(np.zeros(1), dtype))
    gradient.stop_gradient = False
    return gradient


class _Saved:
    """All that is released when a pass frees this part of the graph."""

    __slots__ = ("backward", "inputs", "store", "versions")

    def __init__(self, backward: BackwardFunction, saved: Tensors) -> None:
        self.backward = backward
        self.inputs: list[tuple[str, Tensor, Sequence[int], str]] = []  # Each is (name, history, shape, dtype).
        self.versions: list[tuple[str, weakref.ref[Tensor], int]] = []
        detached = []
        for name, tensor in saved.items():
            stored = tensor.detach()
            # The hook of recompute(use_reentrant=False) gives a tensor back without its strides.
            if not stored.is_contiguous() and engine.saved_tensor_hooks_active():
                stored = contiguous(stored)
            detached.append(stored)
            self.versions.append((name, weakref.ref(stored), version(stored)))
        self.store = engine.new_saved_tensor_store()
        # At the top level, Paddle would take a list or tuple from a hook for several tensors, and may crash on it.
        self.store.save_for_backward(tuple(detached))

    def unpack(self) -> dict[str, Tensor]:
        tensors = {}
        for (name, stored, expected), tensor in zip(self.versions, self.store.saved_tensor()[0], strict=True):
            # What a saved-tensor hook gives back is another tensor, with a version of its own.
            if version(tensor) != expected and tensor is stored():
                raise RuntimeError(f"{name}, which backward needs, was changed in place after the forward call")
            tensors[name] = tensor
        return tensors

    def with_history(
        self, saved: Tensors, output_names: Sequence[str], later: Sequence[str] | None
    ) -> dict[str, Tensor]:
        """Put the saved tensors back into the graph, so that backward can itself be differentiated."""
        saved_outputs = {name: saved[name] for name in output_names if name in saved}
        inputs = {}
        for name, history, shape, dtype in self.inputs:
            if name in saved or saved_outputs:
                inputs[name] = history
                if not history.is_leaf:
                    # The history lives as long as the node, so the real memory goes to a handle of this pass alone.
                    inputs[name] = history[...]
                    place = next(iter(saved.values())).place
                    lend_storage(saved[name] if name in saved else zeros(shape, dtype, place), inputs[name])
        # An output gets a new node, since holding on to its own would be a cycle that nothing can collect.
        sources = (
            {it: inputs[it] for it in later} if later and saved_outputs and output_names[0] not in saved else inputs
        )
        outputs = attach(saved_outputs, sources, saved, self.backward, later) if saved_outputs else {}
        return {name: outputs.get(name, inputs.get(name, tensor)) for name, tensor in saved.items()}


class _Visit:
    """One backward pass's way through one node.

    The pass owns it. Gradients can lead back to their node, so a node that held them would never be freed after a pass
    that raised, or that wanted only some of them.
    """

    __slots__ = ("backward", "creates_graph", "grads", "has_run")

    def __init__(self, backward: BackwardFunction) -> None:
        self.backward = backward
        self.has_run = self.creates_graph = False
        self.grads: dict[str, Tensor] = {}  # These are the outputs' until backward has run, and then the inputs'.


class _Node:
    __slots__ = ("later_inputs", "output_names", "saved", "upstream")

    def __init__(self, saved: _Saved, output_names: Sequence[str], later_inputs: Sequence[str] | None) -> None:
        self.output_names, self.later_inputs = output_names, later_inputs
        self.saved: _Saved | None = saved
        self.upstream: list[Tensor] = []

    def take_output_grad(self, name: str, stand_in: Tensor, proxies: list[Tensor], grad: Tensor) -> Tensor:
        """This hook owns the proxies that no_grad_vars may need, since the node cannot without making a cycle."""
        visit = running.visits.get(self)
        # The inputs that a later output does not depend on do not wait for its gradient.
        is_late = visit is not None and visit.has_run and self.later_inputs and self.later_inputs[0] in visit.grads
        if self.saved is None and not is_late:
            raise RuntimeError("backward ran twice through a freed graph; pass retain_graph=True the first time")
        if visit is None or (visit.has_run and not is_late):
            assert self.saved is not None
            visit = running.visits[self] = _Visit(self.saved.backward)
        own = grad if is_on_host(grad) else view(grad)
        if own is not grad:
            overwrite_storage(grad, stand_in)  # Paddle refuses a hook that changes the place.
        if not is_late:
            visit.grads[name] = own
            return stand_in
        for key, part in visit.backward({name: own}, {}, visit.creates_graph).items():
            visit.grads[key] = call_isolated(None, visit.creates_graph, paddle.add, visit.grads[key], part)
        return stand_in

    def give_input_grad(self, name: str, incoming: Tensor) -> Tensor:
        visit = running.visits[self]
        if not visit.has_run:
            try:
                # The grad mode in a hook is the caller's, but the product is traced only under create_graph.
                self._run(visit, not (incoming.stop_gradient or incoming.is_leaf))
            except BaseException as error:
                traceback.clear_frames(error.__traceback__)  # They would hold the tensors until the next collection.
                raise
        grad: Tensor = visit.grads.pop(name)
        if not is_on_host(grad) or 0 in grad.shape:  # Paddle ignores an empty tensor that a hook returns.
            overwrite_storage(incoming, grad)
        return grad

    def _run(self, visit: _Visit, create_graph: bool) -> None:
        saved, grads = self.saved, visit.grads
        visit.has_run, visit.creates_graph, visit.grads = True, create_graph, {}
        assert saved is not None
        if running.frees_graph and not create_graph:
            self.saved = None
        tensors = saved.unpack()
        if create_graph:
            tensors = saved.with_history(tensors, self.output_names, self.later_inputs)
        visit.grads = dict(saved.backward(grads, tensors, create_graph))

    def ignore(self, grad: Tensor) -> None:
        """This hook is only there to keep the node alive."""


def attach(
    outputs: Tensors,
    trainable: Tensors,
    saved: Tensors,
    backward: BackwardFunction,
    later_inputs: Sequence[str] | None = None,
) -> dict[str, Tensor]:
    """Return `outputs`, none of them empty, as functions of `trainable`. An output and an input never share a name.

    With `later_inputs`, the outputs after the first depend on those alone, and their backward needs no saved tensor.
    """
    return call_isolated(None, False, _build_nodes, outputs, trainable, saved, backward, later_inputs)


def _build_nodes(
    outputs: Tensors, inputs: Tensors, tensors: Tensors, backward: BackwardFunction, later_inputs: Sequence[str] | None
) -> dict[str, Tensor]:
    saved = _Saved(backward, tensors)
    later_inputs = later_inputs if later_inputs and len(later_inputs) < len(inputs) else None
    node, is_shared = _Node(saved, tuple(outputs), later_inputs), len(outputs) > 1
    set_grad_enabled(True)  # It comes only now, since a saved-tensor hook can leave the mode changed.
    product, proxies = _product_of_inputs(
        node, saved, {it: inputs[it] for it in later_inputs} if later_inputs else inputs
    )
    products = dict.fromkeys(outputs, product)
    if later_inputs:
        rest, more = _product_of_inputs(
            node, saved, {name: it for name, it in inputs.items() if name not in later_inputs}
        )
        products[node.output_names[0]], proxies = multiply(product, rest), proxies + more
    return {name: _result(node, products[name], proxies, name, output, is_shared) for name, output in outputs.items()}


def _proxy(tensor: Tensor, shape: list[int], dtype: str) -> Tensor:
    """One element with the tensor's history, which does not keep the tensor's memory alive."""
    proxy = reshape(tensor, shape)
    lend_storage(placeholder(dtype), proxy)
    return proxy


def _product_of_inputs(node: _Node, saved: _Saved, inputs: Tensors) -> tuple[Tensor, list[Tensor]]:
    """A sum will not do: under Paddle's eager primitives it hands every input the shared stand-in gradient itself."""
    factors, excludable = [], []
    for name, tensor in inputs.items():
        shape, dtype, history = tensor.shape, tensor_dtype(tensor), tensor
        factor = _proxy(tensor, shape, dtype)
        add_grad_hook(factor, functools.partial(node.give_input_grad, name))
        factors.append(factor if dtype == "float32" else cast(factor, paddle.float32))
        if not (is_leaf := tensor.is_leaf):
            # Holding the tensor itself would make a cycle if it is later changed in place.
            node.upstream.append(history := _proxy(tensor, shape, dtype))
            exclude_with(tensor, factors[-1])
            excludable.append(factors[-1])
        saved.inputs.append((name, history, shape, dtype))

    # Paddle frees a graph recursively, which overflows the stack on a long chain. The hook of the last factor dies
    # last, so if that factor is a leaf, `upstream` is the last owner of the graph above, and Python frees nested
    # containers from a queue.
    if not is_leaf:
        factors.append(leaf := placeholder("float32").detach())
        leaf.stop_gradient = False
        add_grad_hook(leaf, node.ignore)
    elif len(factors) == 1:
        factors.append(placeholder("float32"))
    product = factors[0]
    for factor in factors[1:]:
        product = multiply(factor, product)  # Paddle frees the first operand last.
    return product, excludable


def _result(node: _Node, product: Tensor, proxies: list[Tensor], name: str, output: Tensor, is_shared: bool) -> Tensor:
    dtype, proxy = tensor_dtype(output), product
    if dtype != "float32":
        proxy = cast(product, output.dtype)
    elif is_shared:
        proxy = view(product)
    lend_storage(output, proxy)
    add_grad_hook(proxy, functools.partial(node.take_output_grad, name, _stand_in_gradient(dtype), proxies))
    return reshape(proxy, output.shape)  # Users' hooks go on this view, where they see the true gradient.


def self_test() -> bool:
    """Whether this Paddle release still behaves as `attach` needs it to."""

    def square_backward(grads: Tensors, saved: Tensors, create_graph: bool) -> Tensors:
        return call_isolated(None, create_graph, lambda: {"x": 2 * saved["x"] * grads["y"]})

    def run() -> bool:
        x = wrap_array(np.array([3.0, 4.0]))
        squared = x * x
        x.stop_gradient = False
        inputs = {"x": x * 1}
        y = attach({"y": squared}, inputs, inputs, square_backward)["y"]
        (first,) = paddle.grad(y, x, create_graph=True)
        (second,) = paddle.grad(first, x)
        return bool(first.tolist() == [6, 8] and second.tolist() == [2, 2])

    try:
        with engine.keeping_final_hooks(), following_passes():
            return call_isolated(None, True, run)
    except Exception:
        return False


_passed: bool | None = False if missing_symbols() else None


def _test_when_safe() -> None:
    """The self-test waits while a graph is traced, or while saved tensors are counted, as a recompute counts them."""
    global _passed
    if _passed is None and paddle.in_dynamic_mode() and not engine.saved_tensor_hooks_active():
        _passed = self_test()


def can_attach() -> bool:
    """Ask this before `attach`, which it also prepares Paddle's engine for."""
    _test_when_safe()
    if _passed is not False:
        engine.install_wrappers()
    return _passed is not False


_test_when_safe()
