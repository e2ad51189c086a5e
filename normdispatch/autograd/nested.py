"""Paddle's own autograd over a function, run inside one of our backward functions, where it can be checked."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from paddle import Tensor

from normdispatch._paddle.devices import call_isolated, is_grad_enabled
from normdispatch._paddle.engine import add_grad_hook, run_nested_backward
from normdispatch._paddle.tensors import Tensors, contiguous, tensor_dtype, view, zeros
from normdispatch.autograd.attach import attach
from normdispatch.autograd.copies import distinct_copy


class Graph:
    """A graph that starts at leaves of its own, so that a pass through it ends there."""

    def __init__(self) -> None:
        self._found: dict[int, Tensor] = {}
        self._make_zeros: list[functools.partial[Tensor]] = []

    def leaf(self, tensor: Tensor, is_trainable: bool) -> Tensor:
        """The graph does not hold the leaf, so its memory lives only if Paddle saves it."""
        leaf = tensor.detach()
        if is_trainable and "float" in tensor_dtype(leaf):
            leaf.stop_gradient = False
            add_grad_hook(leaf, functools.partial(self._found.__setitem__, len(self._make_zeros)))
        self._make_zeros.append(functools.partial(zeros, leaf.shape, tensor_dtype(leaf), leaf.place))
        return leaf

    def gradients(
        self, outputs: Sequence[Tensor], grads: Sequence[Tensor], wanted: Sequence[bool], create_graph: bool = False
    ) -> list[Tensor | None]:
        """Those of the leaves that are wanted, in their order. A leaf that the outputs do not use gets zeros."""
        pairs = [(output, grad) for output, grad in zip(outputs, grads, strict=True) if not output.stop_gradient]
        try:
            if pairs:
                run_nested_backward([output for output, _ in pairs], [grad for _, grad in pairs], create_graph)
            found = [self._found.get(index) for index in range(len(wanted))]
        finally:
            self._found.clear()
        gradients: list[Tensor | None] = []
        for gradient, is_wanted, make_zeros in zip(found, wanted, self._make_zeros, strict=False):
            if not is_wanted or gradient is None:
                gradients.append(make_zeros() if is_wanted else None)
            else:
                gradients.append(gradient if create_graph else _unshared(contiguous(gradient.detach()), gradients))
        return gradients


def _unshared(gradient: Tensor, others: Sequence[Tensor | None]) -> Tensor:
    """The backward of an addition gives both addends the same memory."""
    is_shared = any(other is not None and other.data_ptr() == gradient.data_ptr() for other in others)
    return distinct_copy(gradient) if is_shared else gradient


# It maps leaves of the graph to the float results. A gradient is such a function too, which gives every order.
GraphFunction = Callable[[Sequence[Tensor], Graph], Sequence[Tensor]]


def gradients_of(function: GraphFunction, inputs: Sequence[Tensor], grads: Sequence[Tensor]) -> list[Tensor | None]:
    """The gradient of each input that is not frozen. With the grad mode on, they can be differentiated again."""
    wanted = [not tensor.stop_gradient for tensor in inputs]
    gradients = call_isolated(None, True, _first_order, function, inputs, grads, wanted)
    if not is_grad_enabled():
        return gradients

    def gradient_function(leaves: Sequence[Tensor], graph: Graph) -> Sequence[Tensor]:
        results = _apart(function(leaves[: len(wanted)], graph))
        return [it for it in graph.gradients(results, leaves[len(wanted) :], wanted, True) if it is not None]

    def backward(second: Tensors, saved: Tensors, create_graph: bool) -> Tensors:
        operands = [tensor if create_graph else tensor.detach() for tensor in saved.values()]
        for name, operand in zip(saved, operands, strict=True):
            operand.stop_gradient = name not in trainable_names
        incoming = [second[name] if name in second else make() for name, make in make_zeros.items()]
        found = call_isolated(None, create_graph, gradients_of, gradient_function, operands, incoming)
        return {name: it for name, it in zip(saved, found, strict=True) if it is not None}

    outputs = {f"gradient {index}": it for index, it in enumerate(gradients) if it is not None}
    make_zeros = {name: functools.partial(zeros, it.shape, tensor_dtype(it), it.place) for name, it in outputs.items()}
    operands = {f"operand {index}": tensor for index, tensor in enumerate((*inputs, *grads))}
    trainable_names = [name for name, tensor in operands.items() if not tensor.stop_gradient]
    attached = attach(outputs, {name: operands[name] for name in trainable_names}, operands, backward)
    return [attached.get(f"gradient {index}") for index in range(len(inputs))]


def _apart(results: Sequence[Tensor]) -> Sequence[Tensor]:
    """Paddle 3.0 and 3.1 raise if one start of a pass is computed from another, so each gets a node of its own."""
    return results if len(results) == 1 else list(map(view, results))


def _first_order(
    function: GraphFunction, inputs: Sequence[Tensor], grads: Sequence[Tensor], wanted: Sequence[bool]
) -> list[Tensor | None]:
    graph = Graph()
    # On a plug-in device without kernels, Paddle's backward of a product raises if either factor is frozen.
    trains_all = inputs[0].place.is_custom_place()
    leaves = [graph.leaf(tensor, trains_all or is_wanted) for tensor, is_wanted in zip(inputs, wanted, strict=True)]
    return graph.gradients(_apart(function(leaves, graph)), [grad.detach() for grad in grads], wanted)
