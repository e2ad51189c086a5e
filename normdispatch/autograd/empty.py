"""Results of calls on zero-size tensors. No kernel sees those, since many take them for unallocated."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import paddle
from paddle import Tensor

from normdispatch._paddle.devices import Device, call_isolated, is_grad_enabled
from normdispatch._paddle.tensors import Tensors, lend_storage, tensor_dtype, zeros
from normdispatch.autograd.attach import attach, can_attach


def zero_results(
    specs: Mapping[str, tuple[Sequence[int], str]],
    device: Device,
    inputs: Tensors,
    on_backward: Callable[[], None] = lambda: None,
) -> dict[str, Tensor]:
    """Zeros of these shapes and dtypes, which give each trainable one of `inputs` a gradient of zeros."""
    trainable = {name: tensor for name, tensor in inputs.items() if not tensor.stop_gradient}
    results = {name: zeros(shape, dtype, device.place) for name, (shape, dtype) in specs.items()}
    if not trainable or not is_grad_enabled():
        return results

    def link_results() -> dict[str, Tensor]:
        # A hook cannot replace an empty gradient, so the results hang on a scalar.
        zero = _attached_zero(trainable, device, on_backward) if can_attach() else _composed_zero(trainable)
        return {name: _linked(result, zero) for name, result in results.items()}

    return call_isolated(device, True, link_results)


def _attached_zero(trainable: Tensors, device: Device, on_backward: Callable[[], None]) -> Tensor:
    specs = {name: (tensor.shape, tensor_dtype(tensor)) for name, tensor in trainable.items()}

    def backward(grads: Tensors, saved: Tensors, create_graph: bool) -> Tensors:
        on_backward()
        return {name: zeros(*spec, device.place) for name, spec in specs.items()}

    return attach({"a zero": zeros([], "float32", device.place)}, trainable, {}, backward)["a zero"]


def _composed_zero(trainable: Tensors) -> Tensor:
    """A product with zero would not do, because an input may hold NaN."""
    total = paddle.add_n([tensor.astype("float32").sum() for tensor in trainable.values()])
    return paddle.where(zeros([], "bool", total.place), total, zeros([], "float32", total.place))


def _linked(result: Tensor, zero: Tensor) -> Tensor:
    if "float" not in tensor_dtype(result):
        return result
    base = zeros(result.shape, "float32", zero.place)
    base.stop_gradient = False  # On a device without kernels, Paddle's backward raises if one operand is frozen.
    linked = (base + zero).astype(result.dtype)
    if can_attach():
        lend_storage(result, linked)  # Paddle leaves an empty result of a CPU fallback on the CPU.
    return linked
