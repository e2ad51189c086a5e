"""Calls on zero-size tensors. No kernel sees them, since many take an empty tensor for an unallocated one."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from paddle import Tensor

from normdispatch.dispatch.contract import TensorSpec
from normdispatch.dispatch.device import Device
from normdispatch.dispatch.gradients import attach
from normdispatch.dispatch.op import Tensors
from normdispatch.dispatch.paddle_private import is_grad_enabled, lend_storage, tensor_dtype
from normdispatch.dispatch.tensors import zeros


def empty_outputs(
    outputs: Mapping[str, TensorSpec], device: Device, inputs: Tensors, on_backward: Callable[[], None] = lambda: None
) -> dict[str, Tensor]:
    """Zeros of the right shapes, which give each trainable one of `inputs` a gradient of zeros."""
    trainable = {name: tensor for name, tensor in inputs.items() if not tensor.stop_gradient}
    results = {name: zeros(spec.shape, spec.dtype, device.place) for name, spec in outputs.items()}
    if not trainable or not is_grad_enabled():
        return results
    with device.isolated(grad=True):
        link = _zero_linked_to(trainable, device, on_backward)
        for name, spec in outputs.items():
            base = zeros(spec.shape, "float32", device.place)
            base.stop_gradient = False  # on a device without kernels, Paddle's backward raises if one operand is frozen
            linked = (base + link).astype(spec.dtype)
            lend_storage(results[name], linked)  # Paddle leaves an empty result of a CPU fallback on the CPU
            results[name] = linked
        return results


def _zero_linked_to(trainable: Tensors, device: Device, on_backward: Callable[[], None]) -> Tensor:
    # Hooks do not fire for an empty gradient, so empty inputs are linked through their sum, which is zero.
    filled = {name: t.astype("float32").sum() if 0 in t.shape else t for name, t in trainable.items()}
    specs = {name: (tensor.shape, tensor_dtype(tensor)) for name, tensor in filled.items()}

    def backward(grads: Tensors, saved: Tensors, create_graph: bool) -> Tensors:
        on_backward()
        return {name: zeros(*spec, device.place) for name, spec in specs.items()}

    return attach({"link": zeros([], "float32", device.place)}, filled, {}, backward)["link"]
