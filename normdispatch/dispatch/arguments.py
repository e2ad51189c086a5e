"""The checks that every op's tensors get, before any kernel sees a pointer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import paddle
from paddle import Tensor

from normdispatch._paddle.devices import Device, device_at, is_grad_enabled
from normdispatch._paddle.tensors import Tensors, is_allocated, tensor_dtype
from normdispatch._paddle.tracing import is_traced
from normdispatch.dispatch.contract import Call, TensorSpec
from normdispatch.dispatch.op import Op
from normdispatch.errors import UnallocatedTensorError

# This is the device of traced and distributed tensors, whose data is not one block of memory that we could read.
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
            "was cleared or never initialised. Run `normdispatch doctor` on your script: it prints the "
            "line that cures it, such as CUSTOM_DEVICE_BLACK_LIST=matmul_v2. GLOG_v=3 logs each op as it runs."
        )
    if not value.is_dense():
        raise TypeError(f"{name} must be a dense tensor, not a sparse one")


def check_unchanged_since_forward(saved: Tensors, specs: Mapping[str, TensorSpec], device: Device) -> None:
    """Layer.to and the like swap a tensor's storage without touching its version, and a kernel would read past it."""
    for name, tensor in saved.items():
        shape, dtype, _ = specs[name]
        if not is_allocated(tensor):
            raise UnallocatedTensorError(f"{name}, which backward needs, was cleared after the forward call")
        if tuple(tensor.shape) != shape or tensor_dtype(tensor) != dtype or not device.holds(tensor):
            raise RuntimeError(
                f"{name}, which backward needs, was {dtype} {list(shape)} on {device} in the forward call, but is "
                f"now {tensor_dtype(tensor)} {list(tensor.shape)} on {device_at(tensor.place)}"
            )


def device_of(tensor: Tensor) -> Device:
    """The device that a tensor is on, such as cpu, gpu:1 or npu:0."""
    check_tensor("tensor", tensor)
    return common_device({"tensor": tensor})


def is_symbolic(tensor: Any) -> bool:
    return is_traced(tensor) or bool(tensor.is_dist()) or not paddle.in_dynamic_mode()


def common_device(inputs: Mapping[str, Any]) -> Device:
    if any(is_symbolic(tensor) for tensor in inputs.values()):
        return SYMBOLIC
    (first, tensor), *others = inputs.items()
    device = device_at(tensor.place)
    for name, other in others:
        if not device.holds(other):
            raise ValueError(f"{name} is on {device_at(other.place)}, but {first} is on {device}")
    return device


def checked_specs(inputs: Mapping[str, Any], without_gradient: tuple[str, ...] = ()) -> dict[str, TensorSpec]:
    grad_enabled, specs = is_grad_enabled(), {}
    for name, tensor in inputs.items():
        check_tensor(name, tensor)
        dtype = tensor_dtype(tensor)
        needs_grad = grad_enabled and not tensor.stop_gradient and "float" in dtype and name not in without_gradient
        specs[name] = TensorSpec(tuple(tensor.shape), dtype, needs_grad)
    return specs


def describe_call(op: Op, tensors: tuple[Any, ...], options: tuple[Any, ...]) -> tuple[Call, Device]:
    inputs = {
        name: t
        for name, t in zip(op.signature.inputs, tensors, strict=True)
        if t is not None or name in op.signature.required
    }
    specs = checked_specs(inputs, op.signature.without_gradient)
    device = common_device(inputs)
    call = call_of(op, specs, device, options)
    if op.signature.find_outputs and device is not SYMBOLIC:
        call = replace(call, outputs=op.signature.find_outputs(call, inputs))
    if op.signature.may_be_strided and device is not SYMBOLIC:
        call = replace(
            call, strided=frozenset(name for name in op.signature.may_be_strided if not inputs[name].is_contiguous())
        )
    return call, device


def call_of(op: Op, specs: Mapping[str, TensorSpec], device: Device, options: tuple[Any, ...]) -> Call:
    outputs, checked, features = op.signature.describe(specs, *options)
    given = {name.lower(): name in specs or checked.get(name, it) != it for name, it in op.signature.defaults.items()}
    used = frozenset(
        name for name, is_used in {**given, **features}.items() if is_used and name in op.signature.features
    )
    return Call(op.name, device.name, device.index, specs, outputs, checked, used)
