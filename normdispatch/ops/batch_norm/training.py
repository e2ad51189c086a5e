"""Batch norm over one rank's batch as one op, for a backend that has it fused. Without one, the steps serve."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from paddle import Tensor

from normdispatch.dispatch.contract import Call, TensorSpec
from normdispatch.dispatch.dtypes import compute_dtype
from normdispatch.dispatch.guard import Sample
from normdispatch.dispatch.op import Description, Op, Tensors
from normdispatch.dispatch.paddle_private import is_grad_enabled
from normdispatch.ops.batch_norm import composed, sampling
from normdispatch.ops.batch_norm.definition import INPUT_GRADIENT, MOMENTS, NORMALISE, SUMS
from normdispatch.ops.primitives import cast


def _composed_forward(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, epsilon: float, *, channels_last: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    statistics = composed.moments(x, channels_last=channels_last)
    return composed.normalise(x, *statistics, weight, bias, epsilon, channels_last=channels_last), *statistics


def _composed_backward(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor | None,
    epsilon: float,
    *,
    channels_last: bool = False,
) -> tuple[Tensor, ...]:
    # Under create_graph the statistics must be functions of x.
    statistics = composed.moments(x, channels_last=channels_last) if is_grad_enabled() else (mean, variance)
    sums = composed.sums(x, grad, *statistics, epsilon, channels_last=channels_last)
    count = math.prod(x.shape) // mean.shape[0]
    dx = composed.input_gradient(x, grad, *statistics, weight, *sums, epsilon, count, channels_last=channels_last)
    return dx, *sums


class Training(Op):
    name = "batch_norm.training"
    fuses = MOMENTS.name, NORMALISE.name, SUMS.name, INPUT_GRADIENT.name
    inputs = ("x", "weight", "bias")
    required = ("x",)
    positional = (*inputs, "epsilon")
    without_gradient = ("mean", "variance")
    features = NORMALISE.features
    composed_forward = staticmethod(_composed_forward)
    composed_backward = staticmethod(_composed_backward)

    def describe(self, inputs: Mapping[str, TensorSpec], options: tuple[Any, ...]) -> Description:
        outputs, named, features = NORMALISE.describe(inputs, options)
        return Description(outputs | MOMENTS.describe(inputs, options[1:]).outputs, named, features)

    def call_class(self, call: Call) -> object:
        return NORMALISE.call_class(call)

    def precisions(self, call: Call) -> Iterable[str | None]:
        return [compute_dtype(call.dtype)]  # each sample adds its own dtype, so the statistics are held to this

    def saved(self, call: Call) -> tuple[str, ...]:
        return (*(name for name in call.inputs if name != "bias"), "mean", "variance")

    def run_backward(self, backward: Callable[..., Any], call: Call, grads: Tensors, saved: Tensors) -> Any:
        statistics = saved["mean"], saved["variance"]
        return backward(grads["y"], saved["x"], *statistics, saved.get("weight"), call.options["epsilon"])

    def gradient_specs(self, call: Call) -> Mapping[str, TensorSpec | None]:
        sums = {name: spec._replace(dtype=compute_dtype(call.dtype)) for name, spec in call.inputs.items()}
        return {"x": call.inputs["x"], "weight": sums.get("weight"), "bias": sums.get("bias")}

    def input_gradients(self, call: Call, gradients: Tensors) -> Tensors:
        if "mixed_dtypes" not in call.features:
            return gradients
        return {name: cast(gradient, call.inputs[name].dtype) for name, gradient in gradients.items()}

    def sample_forward(self, call: Call, inputs: Tensors, outputs: Tensors) -> Iterator[Sample]:
        statistics = {name: call.outputs[name] for name in self.without_gradient}
        yield from sampling.moments(replace(call, outputs=statistics), inputs, outputs)
        yield from sampling.normalise(call, {**inputs, **outputs}, outputs)

    def sample_backward(self, call: Call, grads: Tensors, saved: Tensors, gradients: Tensors) -> Iterable[Sample]:
        return sampling.training_gradients(call, {**saved, "grad": grads["y"]}, gradients)


TRAINING = Training()
