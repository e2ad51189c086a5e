"""The checks that every op's tensors get, before any kernel sees a pointer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import paddle
from paddle import Tensor

from normdispatch.dispatch.contract import Call, TensorSpec
from normdispatch.dispatch.device import Device, device_of
from normdispatch.dispatch.errors import UnallocatedTensorError
from normdispatch.dispatch.op import Op
from normdispatch.dispatch.paddle_private import is_allocated, is_grad_enabled, is_traced, tensor_dtype

# Stands for the device of traced and distributed tensors, whose data is not one block of memory that we could read.
SYMBOLIC = Device("symbolic")


def check_tensor(name: str, value: Any) -> None:
    if is_traced(value):
        return
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a paddle.Tensor, not {type(value).__name__}")
    if value.is_dist():
        return
    if not is_allocated(value):
        raise UnallocatedTensorError(
            f"{name} has shape {list(value.shape)} but holds no memory. The op that produced it is at fault, or it "
            "was cleared or never initialised. Run `normdispatch report`: it tests the device's ops, and prints the "
            "line that cures them, such as CUSTOM_DEVICE_BLACK_LIST=matmul_v2. GLOG_v=3 logs each op as it runs."
        )
    if not value.is_dense():
        raise TypeError(f"{name} must be a dense tensor, not a sparse one")


def check_unchanged_since_forward(saved: Mapping[str, Tensor], specs: Mapping[str, TensorSpec], device: Device) -> None:
    """Layer.to and the like swap a tensor's storage without touching its version, and a kernel would read past it."""
    for name, tensor in saved.items():
        shape, dtype, _ = specs[name]
        if not is_allocated(tensor):
            raise UnallocatedTensorError(f"{name}, which backward needs, was cleared after the forward call")
        if tuple(tensor.shape) != shape or tensor_dtype(tensor) != dtype or not device.holds(tensor):
            raise RuntimeError(
                f"{name}, which backward needs, was {dtype} {list(shape)} on {device} in the forward call, but is "
                f"now {tensor_dtype(tensor)} {list(tensor.shape)} on {device_of(tensor)}"
            )


def checked_device_of(tensor: Tensor) -> Device:
    """The device that a tensor is on, such as cpu, gpu:1 or npu:0."""
    check_tensor("tensor", tensor)
    return SYMBOLIC if is_symbolic(tensor) else device_of(tensor)


def is_symbolic(tensor: Any) -> bool:
    return is_traced(tensor) or bool(tensor.is_dist()) or not paddle.in_dynamic_mode()


def describe_call(op: Op, inputs: Mapping[str, Any], options: tuple[Any, ...]) -> tuple[Call, Device]:
    grad_enabled = is_grad_enabled()
    specs = {}
    for name, tensor in inputs.items():
        check_tensor(name, tensor)
        dtype = tensor_dtype(tensor)
        needs_grad = grad_enabled and not tensor.stop_gradient and "float" in dtype and name not in op.without_gradient
        specs[name] = TensorSpec(tuple(tensor.shape), dtype, needs_grad)
    description = op.describe(specs, options)
    device = common_device(inputs)
    return Call(op.name, device.name, device.index, specs, *description), device


def common_device(inputs: Mapping[str, Any]) -> Device:
    if any(is_symbolic(tensor) for tensor in inputs.values()):
        return SYMBOLIC
    (first, tensor), *others = inputs.items()
    device = device_of(tensor)
    for name, other in others:
        if not device.holds(other):
            raise ValueError(f"{name} is on {device_of(other)}, but {first} is on {device}")
    return device
