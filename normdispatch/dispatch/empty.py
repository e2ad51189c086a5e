"""Calls on zero-size tensors. No kernel sees them, since many take an empty tensor for an unallocated one."""

from __future__ import annotations

from paddle import Tensor

from normdispatch.dispatch.contract import Call
from normdispatch.dispatch.device import Device
from normdispatch.dispatch.gradients import attach
from normdispatch.dispatch.op import Tensors
from normdispatch.dispatch.tensors import zeros


def empty_outputs(call: Call, device: Device, inputs: Tensors) -> dict[str, Tensor]:
    """Zeros of the right shapes, which give each trainable input a gradient of zeros."""
    outputs = {name: zeros(spec.shape, spec.dtype, device.place) for name, spec in call.outputs.items()}
    if not call.needs_grad:
        return outputs
    with device.isolated(grad=True):
        link = _zero_linked_to(call, device, inputs)
        # Neither operand is frozen: on a device without kernels, Paddle's backward raises if one is.
        results = {}
        for name, spec in call.outputs.items():
            base = zeros(spec.shape, "float32", device.place)
            base.stop_gradient = False
            results[name] = (base + link).astype(spec.dtype)
        return results


def _zero_linked_to(call: Call, device: Device, inputs: Tensors) -> Tensor:
    trainable = {name: spec for name, spec in call.inputs.items() if spec.needs_grad}
    filled = {name: inputs[name] for name, spec in trainable.items() if spec.size}

    def backward(grads: Tensors, saved: Tensors, create_graph: bool) -> Tensors:
        return {name: zeros(trainable[name].shape, trainable[name].dtype, device.place) for name in names}

    names = list(filled)
    # Hooks do not fire for an empty gradient, so empty inputs are linked through their sum, which is zero.
    terms = [inputs[name].astype("float32").sum() for name in trainable if name not in filled]
    if filled:
        terms.append(attach({"link": zeros([], "float32", device.place)}, filled, {}, backward)["link"])
    return sum(terms[1:], terms[0])
