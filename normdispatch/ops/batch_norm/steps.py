"""Batch norm's local steps, each an op. They get arguments that the public function has checked.

In their formulas, r = 1 / sqrt(variance + epsilon) and n = (x - mean) * r, each per channel.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from paddle import Tensor

from normdispatch._paddle.tensors import tensor_dtype
from normdispatch.dispatch.contract import Call, TensorSpec
from normdispatch.dispatch.op import Description, Function, Op, size_bucket
from normdispatch.dtypes import compute_dtype
from normdispatch.ops.batch_norm import reference
from normdispatch.ops.channels import Channels
from normdispatch.ops.define import define
from normdispatch.ops.primitives import cast


def moments(x: Tensor, *, channels_last: bool = False) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance. The second pass also corrects the mean, so a large one does no harm."""
    channels = Channels(x, channels_last)
    rough = channels.mean(channels.x)
    centred = channels.x - channels.spread(rough)
    correction = channels.mean(centred)
    centred = centred - channels.spread(correction)
    return rough + correction, channels.mean(centred * centred)


def normalise(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
    *,
    channels_last: bool = False,
) -> Tensor:
    """n * weight + bias."""
    channels = Channels(x, channels_last)
    y = (channels.x - channels.spread(mean)) * channels.factor(variance, weight, epsilon)
    return cast(y if bias is None else y + channels.spread(bias), tensor_dtype(x))


def sums(
    x: Tensor, grad: Tensor, mean: Tensor, variance: Tensor, epsilon: float, *, channels_last: bool = False
) -> tuple[Tensor, Tensor]:
    """sum(grad * n) and sum(grad), which are the gradients of the weight and the bias."""
    channels = Channels(x, channels_last)
    grad = cast(grad, channels.dtype)
    products = channels.sum(grad * (channels.x - channels.spread(mean)))
    return products * channels.inverse_spread(variance, epsilon).reshape([-1]), channels.sum(grad)


def input_gradient(
    x: Tensor,
    grad: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor | None,
    dweight: Tensor | None,
    dbias: Tensor | None,
    epsilon: float,
    count: int,
    *,
    channels_last: bool = False,
) -> Tensor:
    """weight * r * (grad - dbias / count - n * dweight / count); with global statistics, weight * r * grad."""
    channels = Channels(x, channels_last)
    grad = cast(grad, channels.dtype)
    if dweight is not None and dbias is not None:
        slope = channels.inverse_spread(variance, epsilon) * channels.spread(dweight) * (1 / count)
        grad = grad - channels.spread(dbias) * (1 / count) - (channels.x - channels.spread(mean)) * slope
    return cast(grad * channels.factor(variance, weight, epsilon), tensor_dtype(x))


def running(
    running_mean: Tensor, running_var: Tensor, mean: Tensor, variance: Tensor, momentum: float
) -> tuple[Tensor, Tensor]:
    """The new running statistics. The momentum is the share of the old ones."""

    def blend(old: Tensor, new: Tensor) -> Tensor:
        wide = compute_dtype(tensor_dtype(old), tensor_dtype(new))
        return cast(cast(old, wide) * momentum + cast(new, wide) * (1 - momentum), tensor_dtype(old))

    return blend(running_mean, mean), blend(running_var, variance)


def define_step(
    name: str, outputs: tuple[str, ...], options: tuple[str, ...], features: list[str], **overrides: Any
) -> Callable[[Function], Op]:
    """Define an op over x, whose options are `options` and then `channels_last`."""
    fields: dict[str, Any] = {
        "describe": functools.partial(_describe, outputs, (*options, "channels_last")),
        "call_class": _call_class,
        # Sums over half-precision values are owed in float32 all the same. Each sample adds its own dtype to this.
        "precisions": lambda call: [compute_dtype(call.dtype)],
        "backward": None,
    }
    return define(f"batch_norm.{name}", features=features, **fields | overrides)


def _describe(
    outputs: tuple[str, ...], names: tuple[str, ...], inputs: Mapping[str, TensorSpec], *values: Any
) -> Description:
    x, options = inputs["x"], dict(zip(names, values, strict=True))
    vector = TensorSpec((x.shape[-1 if options["channels_last"] else 1],), compute_dtype(x.dtype))
    features = {
        "no_weight": "weight" not in inputs,
        "no_bias": "bias" not in inputs,
        "global_stats": "dbias" not in inputs,
        "mixed_dtypes": any(it.dtype != vector.dtype for name, it in inputs.items() if name not in ("x", "grad")),
    }
    specs = {name: TensorSpec(x.shape, x.dtype) if name in ("y", "dx") else vector for name in outputs}
    return Description(specs, options, features)


def _call_class(call: Call) -> object:
    x, channels_last = call.inputs["x"], call.options["channels_last"]
    channels = x.shape[-1 if channels_last else 1]
    inner = 1 if channels_last else x.size // (x.shape[0] * channels)
    buckets = size_bucket(inner), size_bucket(x.size)
    return channels_last, call.options.get("epsilon"), len(x.shape), channels, inner % 8, buckets


def _describe_running(inputs: Mapping[str, TensorSpec], momentum: float) -> Description:
    outputs = {"new_mean": inputs["running_mean"], "new_variance": inputs["running_var"]}
    return Description(outputs, {"momentum": momentum}, {"mixed_dtypes": len({it.dtype for it in inputs.values()}) > 1})


MOMENTS = define_step("moments", ("mean", "variance"), (), [], sample=reference.sample_moments)(moments)
NORMALISE = define_step(
    "normalise", ("y",), ("epsilon",), ["no_weight", "no_bias", "mixed_dtypes"], sample=reference.sample_normalise
)(normalise)
SUMS = define_step("sums", ("dweight", "dbias"), ("epsilon",), ["mixed_dtypes"], sample=reference.sample_sums)(sums)
INPUT_GRADIENT = define_step(
    "input_gradient",
    ("dx",),
    ("epsilon", "count"),
    ["no_weight", "global_stats", "mixed_dtypes"],
    sample=reference.sample_input_gradient,
)(input_gradient)
RUNNING = define(
    "batch_norm.running",
    features=["mixed_dtypes"],
    describe=_describe_running,
    call_class=lambda call: call.inputs["mean"].shape,
    sample=reference.sample_running,
    backward=None,
)(running)
