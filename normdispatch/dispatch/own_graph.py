"""The trial that a kernel which is already a differentiable Paddle op must pass to keep its own graph."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import paddle

from normdispatch.dispatch import paddle_private as private
from normdispatch.dispatch.contract import Kernel
from normdispatch.dispatch.copies import make_contiguous
from normdispatch.dispatch.guard import BadResultError, check_structure
from normdispatch.dispatch.health import BACKWARD, FORWARD
from normdispatch.dispatch.op import Tensors
from normdispatch.dispatch.referee import Referee, observer
from normdispatch.dispatch.tensors import from_values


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
        watching.admits(referee, kernel, BACKWARD)
    try:
        _try_backward(referee, kernel, copies, outputs)
    except Exception as error:
        referee.fail(kernel, BACKWARD, error)
    if watching is not None:
        watching.admits(referee, kernel, FORWARD)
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
    with device.isolated(grad=True):
        paddle.autograd.backward(list(in_graph.values()), list(grads.values()))
    with device.isolated():
        specs = {name: spec for name, spec in call.inputs.items() if spec.needs_grad}
        gradients = check_structure([inputs[name].grad for name in specs], specs, device)
        known = {**inputs, **outputs}
        saved = {name: make_contiguous(known[name]) for name in op.saved(call)}
        samples = () if referee.settings.verify == "off" else op.sample_backward(call, grads, saved, gradients)
        referee.check_values(kernel, BACKWARD, samples)
