"""Batch norm by its steps, in both directions. That is also the last resort of the fused op, batch_norm.training."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from paddle import Tensor

from normdispatch._paddle.devices import Device, call_isolated, host_place, is_grad_enabled
from normdispatch._paddle.tensors import Tensors, tensor_dtype, to_array, view, zeros
from normdispatch.autograd.attach import attach, can_attach
from normdispatch.autograd.copies import distinct_copy, make_contiguous, transfer
from normdispatch.autograd.empty import zero_results
from normdispatch.dispatch.arguments import SYMBOLIC, checked_specs, common_device
from normdispatch.dispatch.contract import Call, TensorSpec
from normdispatch.dispatch.op import Backward
from normdispatch.dispatch.plan import backward_by_steps, dispatch
from normdispatch.dtypes import compute_dtype
from normdispatch.errors import SyncError
from normdispatch.ops.batch_norm import reference, steps
from normdispatch.ops.batch_norm.steps import INPUT_GRADIENT, MOMENTS, NORMALISE, SUMS
from normdispatch.ops.batch_norm.sync import Channel, Ranks
from normdispatch.ops.primitives import cast

Statistics = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Steps:
    """What is known of a checked call. It holds no tensor, so it can be cached and kept for backward."""

    specs: Mapping[str, TensorSpec]  # These are of x, and of the weight and the bias if they are given.
    device: Device
    epsilon: float
    channels_last: bool

    @property
    def per_channel(self) -> int:
        """How many values of each channel this rank has, or -1 while that is not known."""
        others = list(self.specs["x"].shape)
        del others[-1 if self.channels_last else 1]
        return -1 if -1 in others else math.prod(others)

    @property
    def trainable(self) -> list[str]:
        return [name for name, spec in self.specs.items() if spec.needs_grad]

    @property
    def leaves_gradients_to_paddle(self) -> bool:
        return self.device is SYMBOLIC or (not can_attach() and bool(self.trainable))

    def with_global_statistics(self, tensors: Tensors, running: Statistics) -> Tensor:
        statistics = running[0].detach(), running[1].detach()
        if not self.trainable or self.leaves_gradients_to_paddle:
            return self._normalise(tensors, statistics)
        # They are copied, because training may update them in place before our backward runs.
        statistics = distinct_copy(statistics[0]), distinct_copy(statistics[1])
        y = call_isolated(None, False, self._normalise, tensors, statistics)
        return self._attach(y, tensors, statistics, None, None)

    def with_batch_statistics(
        self, tensors: Tensors, channel: Channel | None = None, running_mean: Tensor | None = None
    ) -> tuple[Tensor, Statistics, int]:
        """y, the statistics of all ranks, and their number of values per channel."""
        by_paddle = self.leaves_gradients_to_paddle
        if by_paddle and channel is not None:
            raise SyncError(
                "sync batch norm cannot train in a traced graph, or on a Paddle release that fails our self-test. "
                "Use eager mode or to_static(full_graph=False), and call eval() before exporting."
            )
        grad, count, ranks = by_paddle and is_grad_enabled(), self.per_channel, None
        x = tensors["x"] if by_paddle else call_isolated(self.device, False, make_contiguous, tensors["x"])
        statistics = call_isolated(None, grad, dispatch, MOMENTS, (x,), (self.channels_last,))
        if channel is not None:
            local = reference.Moments(count, *map(to_array, statistics))
            ranks = Ranks(channel, self.device, running_mean, local, "x" in self.trainable)
            count, statistics = ranks.count, (ranks.mean, ranks.variance)
        y = call_isolated(None, grad, self._normalise, {**tensors, "x": x}, statistics)
        if not by_paddle:
            y = self._attach(y, tensors, statistics, count, ranks if ranks and ranks.meet_in_backward else None)
        return y, (statistics[0].detach(), statistics[1].detach()), count

    def _normalise(self, tensors: Tensors, statistics: Statistics) -> Tensor:
        operands = tensors["x"], *statistics, tensors.get("weight"), tensors.get("bias")
        return dispatch(NORMALISE, operands, (self.epsilon, self.channels_last))

    def _attach(
        self, y: Tensor, tensors: Tensors, statistics: Statistics, count: int | None, ranks: Ranks | None
    ) -> Tensor:
        inputs = {name: tensors[name] for name in self.trainable}
        if ranks is not None:
            inputs = self._inputs_of_every_rank(inputs, tensor_dtype(statistics[0]))
        if not inputs:
            return y
        saved = {name: tensors[name] for name in ("x", "weight") if name in tensors}
        saved |= {"mean": statistics[0], "variance": statistics[1]}
        placeholders = {name: tensor_dtype(tensor) for name, tensor in inputs.items() if name not in self.specs}
        vector = TensorSpec(tuple(statistics[0].shape), tensor_dtype(statistics[0]))
        specs = {**self.specs, "mean": vector, "variance": vector._replace(dtype=tensor_dtype(statistics[1]))}
        backward = _Gradients(self, specs, placeholders, count, ranks)
        if not specs["x"].size:
            return zero_results({"y": specs["x"][:2]}, self.device, inputs, backward.give_no_sums)["y"]
        y = attach({"y": y}, inputs, saved, backward_by_steps(backward, specs, self.device))["y"]
        # An empty rank has one more node after ours, which this view matches.
        return y if ranks is None else call_isolated(self.device, True, view, y)

    def _inputs_of_every_rank(self, trainable: Tensors, wide: str) -> dict[str, Tensor]:
        """There are always three, with a placeholder for each that does not train.

        A rank that trains nothing here must still give the others its sums. And Paddle orders the backward of parallel
        branches by their depth, so that must be the same on every rank.
        """
        inputs: dict[str, Tensor] = {}
        for name in ("x", "weight", "bias"):
            if name in trainable:
                inputs[name] = trainable[name]
            else:
                placeholder = zeros([1], self.specs[name].dtype if name in self.specs else wide, self.device.place)
                placeholder.stop_gradient = False
                inputs[f"placeholder for {name}"] = placeholder
        return inputs


@dataclass(frozen=True)
class _Gradients:
    """It takes the local sums, exchanges them, and computes the input's gradient."""

    steps: Steps
    specs: Mapping[str, TensorSpec]  # These are of the inputs and the statistics.
    placeholders: Mapping[str, str]  # These are the dtypes of one-element inputs that only shape the graph.
    count: int | None  # This is the number of values per channel on all ranks, or None under global statistics.
    ranks: Ranks | None  # It is None unless the ranks meet in backward.

    def __call__(self, grads: Tensors, saved: Tensors, create_graph: bool) -> Tensors:
        gradients = self._gradients(grads["y"], saved, create_graph)
        wanted = {name: cast(gradients[name], self.specs[name].dtype) for name in self.steps.trainable}
        return wanted | {name: zeros([1], dtype, self.steps.device.place) for name, dtype in self.placeholders.items()}

    def give_no_sums(self) -> None:
        """This is the part of a rank whose batch is empty."""
        if self.ranks is not None:
            self.ranks.sum_gradients(np.zeros((2, self.specs["mean"].size), self.specs["mean"].dtype))

    def _gradients(self, grad: Tensor, saved: Tensors, create_graph: bool) -> dict[str, Tensor]:
        x, statistics = saved["x"], (saved["mean"], saved["variance"])
        if create_graph and self.count is not None and self.specs["x"].needs_grad:
            statistics = self._statistics_as_functions_of(x, self.count)
        gradients: dict[str, Tensor] = {}
        totals: Sequence[Tensor | None] = (None, None)
        if self.count is not None or any(spec.needs_grad for name, spec in self.specs.items() if name != "x"):
            sums = dispatch(SUMS, (x, grad, *statistics), (self.steps.epsilon, self.steps.channels_last))
            gradients["weight"], gradients["bias"] = sums
            if self.count is not None:
                totals = self._over_ranks(sums, create_graph)
        if self.specs["x"].needs_grad:
            options = self.steps.epsilon, self.count or 1, self.steps.channels_last
            gradients["x"] = dispatch(INPUT_GRADIENT, (x, grad, *statistics, saved.get("weight"), *totals), options)
        return gradients

    def _over_ranks(self, sums: Sequence[Tensor], create_graph: bool) -> Sequence[Tensor]:
        if self.ranks is None:
            return sums
        if create_graph:
            return [self.ranks.differentiable_sum(part) for part in sums]
        return self.ranks.sum_gradients(np.stack([to_array(part) for part in sums]))

    def _statistics_as_functions_of(self, x: Tensor, count: int) -> tuple[Tensor, Tensor]:
        local_mean, local_variance = dispatch(MOMENTS, (x,), (self.steps.channels_last,))
        if self.ranks is None:
            return local_mean, local_variance
        share = self.specs["x"].size / self.specs["mean"].size / count
        # This arithmetic is not guarded, so it is done on the host.
        local_mean, local_variance = transfer(local_mean, host_place()), transfer(local_variance, host_place())
        mean = self.ranks.differentiable_sum(local_mean * share)
        distance = local_mean - mean
        variance = self.ranks.differentiable_sum((local_variance + distance * distance) * share)
        return transfer(mean, self.steps.device.place), transfer(variance, self.steps.device.place)


def _by_steps(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, epsilon: float, *, channels_last: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    tensors = {name: it for name, it in (("x", x), ("weight", weight), ("bias", bias)) if it is not None}
    call = Steps(checked_specs(tensors), common_device(tensors), epsilon, channels_last)
    y, statistics, _ = call.with_batch_statistics(tensors)
    return y, *statistics


def _fused_backward(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor | None,
    epsilon: float,
    *,
    channels_last: bool = False,
) -> tuple[Tensor, ...]:
    """This serves a fused kernel that has no backward, and create_graph."""
    # Under create_graph the statistics must be functions of x.
    statistics = steps.moments(x, channels_last=channels_last) if is_grad_enabled() else (mean, variance)
    sums = steps.sums(x, grad, *statistics, epsilon, channels_last=channels_last)
    count = math.prod(x.shape) // mean.shape[0]
    dx = steps.input_gradient(x, grad, *statistics, weight, *sums, epsilon, count, channels_last=channels_last)
    return dx, *sums


def _run_backward(backward: Callable[..., Any], call: Call, grads: Tensors, saved: Tensors) -> Any:
    statistics = saved["mean"], saved["variance"]
    return backward(grads["y"], saved["x"], *statistics, saved.get("weight"), call.options["epsilon"])


def _gradient_specs(call: Call) -> Mapping[str, TensorSpec | None]:
    sums = {name: spec._replace(dtype=compute_dtype(call.dtype)) for name, spec in call.inputs.items()}
    return {"x": call.inputs["x"], "weight": sums.get("weight"), "bias": sums.get("bias")}


def _to_inputs(call: Call, gradients: Tensors) -> Tensors:
    if "mixed_dtypes" not in call.features:
        return gradients
    return {name: cast(gradient, call.inputs[name].dtype) for name, gradient in gradients.items()}


TRAINING = steps.define_step(
    "training",
    ("y", "mean", "variance"),
    ("epsilon",),
    ["no_weight", "no_bias", "mixed_dtypes"],
    steps=(MOMENTS.name, NORMALISE.name, SUMS.name, INPUT_GRADIENT.name),
    without_gradient=("mean", "variance"),
    sample=reference.sample_training,
    backward=Backward(
        function=_fused_backward,
        sample=reference.sample_training_backward,
        saved=lambda call: [*(name for name in call.inputs if name != "bias"), "mean", "variance"],
        run=_run_backward,
        returns=_gradient_specs,
        to_inputs=_to_inputs,
    ),
)(_by_steps)
