"""Calls on zero-size tensors. No kernel sees them, since many take an empty tensor for an unallocated one."""

from __future__ import annotations

from collections.abc import Mapping

from paddle import Tensor

from normdispatch.dispatch.contract import TensorSpec
from normdispatch.dispatch.device import Device
from normdispatch.dispatch.gradients import attach
from normdispatch.dispatch.op import Tensors
from normdispatch.dispatch.paddle_private import is_grad_enabled, replace_storage, tensor_dtype
from normdispatch.dispatch.tensors import zeros


def empty_outputs(outputs: Mapping[str, TensorSpec], device: Device, inputs: Tensors) -> dict[str, Tensor]:
    """Zeros of the right shapes, which give each trainable one of `inputs` a gradient of zeros."""
    trainable = {name: tensor for name, tensor in inputs.items() if not tensor.stop_gradient}
    if not trainable or not is_grad_enabled():
        return {name: zeros(spec.shape, spec.dtype, device.place) for name, spec in outputs.items()}
    with device.isolated(grad=True):
        link = _zero_linked_to(trainable, device)
        results = {}
        for name, spec in outputs.items():
            base = zeros(spec.shape, "float32", device.place)
            base.stop_gradient = False  # on a device without kernels, Paddle's backward raises if one operand is frozen
            results[name] = (base + link).astype(spec.dtype)
            # Paddle leaves an empty result of a CPU fallback on the CPU.
            replace_storage(results[name], zeros(spec.shape, spec.dtype, device.place))
        return results


def _zero_linked_to(trainable: Tensors, device: Device) -> Tensor:
    filled = {name: tensor for name, tensor in trainable.items() if 0 not in tensor.shape}
    specs = {name: (tensor.shape, tensor_dtype(tensor)) for name, tensor in filled.items()}

    def backward(grads: Tensors, saved: Tensors, create_graph: bool) -> Tensors:
        return {name: zeros(*spec, device.place) for name, spec in specs.items()}

    # Hooks do not fire for an empty gradient, so empty inputs are linked through their sum, which is zero.
    terms = [tensor.astype("float32").sum() for name, tensor in trainable.items() if name not in filled]
    if filled:
        terms.append(attach({"link": zeros([], "float32", device.place)}, filled, {}, backward)["link"])
    return sum(terms[1:], terms[0])
