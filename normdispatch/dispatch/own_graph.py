"""The trial that a kernel which is already a differentiable Paddle op must pass to keep its own graph."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator

import numpy as np
import paddle
from paddle import Tensor

from normdispatch.dispatch import paddle_private as private
from normdispatch.dispatch.contract import Kernel
from normdispatch.dispatch.copies import make_contiguous
from normdispatch.dispatch.guard import BadResultError, check_structure
from normdispatch.dispatch.health import BACKWARD, FORWARD
from normdispatch.dispatch.op import Tensors
from normdispatch.dispatch.referee import Referee, observer
from normdispatch.dispatch.tensors import from_values

_STDERR = 2
_redirecting = threading.Lock()


def may_keep_own_graph(
    referee: Referee, kernel: Kernel, inputs: Tensors, forward: Callable[[Tensors], Tensors]
) -> bool:
    # Recompute counts the tensors that each of its two passes saves, and a trial would come in only one.
    if referee.obstacle(kernel, BACKWARD, kernel) or private.saved_tensor_hooks_active():
        return False
    if referee.has_passed(kernel, BACKWARD) and referee.settings.verify != "always":
        return True
    if private.is_capturing_graph():
        return False
    copies = {name: tensor.detach() for name, tensor in inputs.items()}
    for name, spec in referee.call.inputs.items():
        copies[name].stop_gradient = not spec.needs_grad
    outputs = forward(copies)
    watching = observer.get()
    if watching is not None:
        watching.on_running(kernel, BACKWARD)
    try:
        _try_backward(referee, kernel, copies, outputs)
    except Exception as error:
        referee.fail(kernel, BACKWARD, error)
    if watching is not None:
        watching.on_running(kernel, FORWARD)
    return referee.failure(kernel, BACKWARD) is None


def _try_backward(referee: Referee, kernel: Kernel, inputs: Tensors, outputs: Tensors) -> None:
    op, call, device = referee.op, referee.call, referee.device
    in_graph = {name: output for name, output in outputs.items() if name not in op.without_gradient}
    if any(output.stop_gradient for output in in_graph.values()):
        raise BadResultError("graph", "is declared differentiable, but its result is cut off from the graph")
    random = np.random.default_rng(0)  # not Paddle's generator, whose sequence belongs to the user
    grads = {
        name: from_values(random.standard_normal(spec.shape, np.float32), spec.dtype, device.place)
        for name, spec in call.outputs.items()
        if name in in_graph
    }
    specs = {name: spec for name, spec in call.inputs.items() if spec.needs_grad}
    with device.isolated(grad=True):
        found = _gradients_without_final_hooks(in_graph, grads, {name: inputs[name] for name in specs})
    with device.isolated():
        gradients = check_structure([found.get(name) for name in specs], specs, device)
        known = {**inputs, **outputs}
        saved = {name: make_contiguous(known[name]) for name in op.saved(call)}
        samples = () if referee.settings.verify == "off" else op.sample_backward(call, grads, saved, gradients)
        referee.check_values(kernel, BACKWARD, samples)


def _gradients_without_final_hooks(outputs: Tensors, grads: Tensors, leaves: Tensors) -> Tensors:
    """A backward that ends would use up the hooks that wait for the user's, such as AMP's master gradients.

    So this one is broken off as soon as the last gradient has arrived.
    """
    found: dict[str, Tensor] = {}
    with contextlib.ExitStack() as silence:

        def take(name: str, gradient: Tensor) -> None:
            found[name] = gradient
            if len(found) == len(leaves):
                silence.enter_context(_without_native_log())  # Paddle logs any exception in a backward
                raise StopIteration

        for name, leaf in leaves.items():
            private.add_grad_hook(leaf, functools.partial(take, name))
        try:
            paddle.autograd.backward(list(outputs.values()), list(grads.values()))
        except Exception:
            if len(found) < len(leaves):
                raise
    return found


@contextlib.contextmanager
def _without_native_log() -> Iterator[None]:
    with _redirecting, open(os.devnull, "w") as nowhere:
        kept = os.dup(_STDERR)
        os.dup2(nowhere.fileno(), _STDERR)
        try:
            yield
        finally:
            os.dup2(kept, _STDERR)
            os.close(kept)
