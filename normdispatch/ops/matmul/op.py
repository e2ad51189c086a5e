"""A product of [batch, heads, rows, columns] tensors, in three forms that each use other kernels of the device."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import paddle
from paddle import Tensor

from normdispatch._paddle.tensors import is_allocated
from normdispatch.autograd.copies import swap_axes
from normdispatch.dispatch.contract import Call, TensorSpec
from normdispatch.dispatch.op import Backward, Description, size_bucket
from normdispatch.dispatch.plan import dispatch
from normdispatch.ops.define import define
from normdispatch.ops.matmul import reference
from normdispatch.verify.guard import BadResultError

Product = Callable[[Tensor, Tensor, bool, bool], Tensor]  # It takes a, b, transpose_a and transpose_b.


def matmul(a: Tensor, b: Tensor, transpose_b: bool) -> Tensor:
    """This runs one product alone, for its cases. Otherwise only `attention` calls the op, with checked arguments."""
    return dispatch(MATMUL, (a, b), (transpose_b,))


def _describe(inputs: Mapping[str, TensorSpec], transpose_b: bool) -> Description:
    a, b = inputs["a"], inputs["b"]
    y = TensorSpec((*a.shape[:-1], b.shape[-2 if transpose_b else -1]), a.dtype)
    return Description({"y": y}, {"transpose_b": transpose_b})


def _call_class(call: Call) -> object:
    specs = (*call.inputs.values(), call.outputs["y"])
    return call.options, [(size_bucket(spec.size), size_bucket(spec.shape[-1]), spec.shape[-1] % 8) for spec in specs]


def _by_bmm(a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool) -> Tensor:
    left, right = swap_axes(a, 2) if transpose_a else a, swap_axes(b, 2) if transpose_b else b
    return _with_batch_of(a, paddle.bmm(_stack(left), _stack(right)))


def _by_matrices(a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool) -> Tensor:
    pairs = zip(_stack(a).unbind(), _stack(b).unbind(), strict=True)
    products = [_allocated(paddle.matmul(left, right, transpose_a, transpose_b)) for left, right in pairs]
    return _with_batch_of(a, paddle.stack(products))


def _stack(tensor: Tensor) -> Tensor:
    return tensor.reshape([-1, *tensor.shape[2:]])


def _allocated(product: Tensor) -> Tensor:
    """Handing an unallocated tensor to another op can crash."""
    if not is_allocated(product):
        raise BadResultError("unallocated", "returned an unallocated tensor for a product")
    return product


def _with_batch_of(a: Tensor, stack: Tensor) -> Tensor:
    return _allocated(stack).reshape([*a.shape[:2], *stack.shape[1:]])


def _kernel(product: Product) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def forward(a: Tensor, b: Tensor, transpose_b: bool) -> Tensor:
        return product(a, b, False, transpose_b)

    def backward(grad: Tensor, a: Tensor, b: Tensor, transpose_b: bool) -> tuple[Tensor, Tensor]:
        db = product(grad, a, True, False) if transpose_b else product(a, grad, True, False)
        return product(grad, b, False, not transpose_b), db

    return forward, backward


_composed, _backward = _kernel(paddle.matmul)

MATMUL = define(
    "attention.matmul",
    describe=_describe,
    call_class=_call_class,
    # GPUs may multiply float32 in TF32, which has float16's ten bits.
    precisions=lambda call: [call.dtype, "float16" if call.dtype == "float32" else None],
    sample=reference.sample_forward,
    backward=Backward(function=_backward, sample=reference.sample_backward),
    other_forms={"bmm": _kernel(_by_bmm), "matrices": _kernel(_by_matrices)},
)(_composed)
