"""masked_mean: its public function, its checks, and its form in stock ops, in which no shape depends on the data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import paddle
from paddle import Tensor

from normdispatch._paddle.tensors import tensor_dtype
from normdispatch._paddle.tracing import not_rewritten
from normdispatch.dispatch.contract import TensorSpec
from normdispatch.dispatch.op import Backward, Description, size_bucket
from normdispatch.dispatch.plan import dispatch
from normdispatch.dtypes import compute_dtype
from normdispatch.ops.checks import broadcasts_to, check_floats, check_mask_dtype
from normdispatch.ops.define import define
from normdispatch.ops.masked_mean import reference
from normdispatch.ops.primitives import blocked_sum, cast, constant, expand, non_zero, select, sizes


@not_rewritten
def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean of `values` where `mask` is non-zero, as a 0-d tensor. `mask` has their rank, and broadcasts.

    The mean of nothing is a zero that is still attached to the graph, so every parameter gets a zero gradient and no
    rank of a distributed job skips its backward.
    """
    return dispatch(MASKED_MEAN, (values, mask), ())


def _describe(inputs: Mapping[str, TensorSpec]) -> Description:
    values, mask = inputs["values"], inputs["mask"]
    check_floats({"values": values})
    check_mask_dtype("mask", mask.dtype)
    if not broadcasts_to(mask.shape, values.shape):
        raise ValueError(
            f"mask must have the rank of values and broadcast to its shape {list(values.shape)}, "
            f"but has shape {list(mask.shape)}"
        )
    return Description({"y": TensorSpec((), values.dtype)}, {}, {"broadcast_mask": mask.shape != values.shape})


def _composed(values: Tensor, mask: Tensor) -> Tensor:
    wide, shape = compute_dtype(tensor_dtype(values)), sizes(values)
    keep = _flat(non_zero(mask), shape)
    total = blocked_sum(select(keep, _flat(cast(values, wide), shape), 0.0), 0)
    return cast((total / _count(keep, wide)).sum(), tensor_dtype(values))


def _backward(grad: Tensor, mask: Tensor, shape: tuple[int, ...]) -> Tensor:
    wide = compute_dtype(tensor_dtype(grad))
    keep = _flat(non_zero(mask), shape)
    share = cast(grad, wide) / _count(keep, wide)
    flat = select(keep, share.expand(keep.shape), 0.0)
    return cast(flat.reshape(shape) if shape else flat.sum(), tensor_dtype(grad))


def _flat(tensor: Tensor, shape: Sequence[Any]) -> Tensor:
    """A 0-d tensor is expanded, since reshaping one needs a kernel that some devices lack."""
    return expand(tensor, list(shape) or [1]).reshape([-1])


def _count(keep: Tensor, dtype: str) -> Tensor:
    """The count is at least 1, so that the mean of nothing is 0."""
    count = blocked_sum(keep.astype(dtype), 0)
    return paddle.maximum(count, constant(1.0, count))


MASKED_MEAN = define(
    "masked_mean",
    features=["broadcast_mask"],
    masks=("mask",),
    without_gradient=("mask",),
    describe=_describe,
    call_class=lambda call: [(len(spec.shape), size_bucket(spec.size)) for spec in call.inputs.values()],
    sample=reference.sample_forward,
    backward=Backward(
        function=_backward,
        sample=reference.sample_backward,
        saved=lambda call: ["mask"],
        run=lambda backward, call, grads, saved: backward(grads["y"], saved["mask"], call.inputs["values"].shape),
        returns=lambda call: {"values": call.inputs["values"]},
    ),
)(_composed)
