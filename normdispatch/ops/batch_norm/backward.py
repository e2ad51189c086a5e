"""The backward of one batch norm call: local sums, their exchange, and the input's gradient."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from paddle import Tensor

from normdispatch.dispatch.arguments import check_unchanged_since_forward
from normdispatch.dispatch.configuration import resumed_scope
from normdispatch.dispatch.contract import TensorSpec
from normdispatch.dispatch.copies import differentiable_operand, make_contiguous, transfer
from normdispatch.dispatch.device import Device
from normdispatch.dispatch.dispatcher import dispatch
from normdispatch.dispatch.op import Tensors
from normdispatch.dispatch.paddle_private import host_place
from normdispatch.dispatch.tensors import zeros
from normdispatch.ops.batch_norm.definition import INPUT_GRADIENT, MOMENTS, SUMS
from normdispatch.ops.batch_norm.ranks import Ranks
from normdispatch.ops.primitives import cast


@dataclass(frozen=True)
class Backward:
    specs: Mapping[str, TensorSpec]  # of x, weight, bias, mean and variance
    placeholders: Mapping[str, str]  # the dtypes of one-element inputs that are there only to shape the graph
    device: Device
    epsilon: float
    channels_last: bool
    count: int | None  # the values per channel on all ranks; None under global statistics
    ranks: Ranks | None  # None unless they meet in backward
    scope: tuple[str, ...] | None

    def __call__(self, grads: Tensors, saved: Tensors, create_graph: bool) -> Tensors:
        check_unchanged_since_forward(saved, self.specs, self.device)
        with self.device.isolated(create_graph), resumed_scope(self.scope):
            prepare = differentiable_operand if create_graph else make_contiguous
            saved = {name: prepare(tensor) for name, tensor in saved.items()}
            gradients = self._gradients(prepare(grads["y"]), saved, create_graph)
            wanted = {name: cast(gradients[name], spec.dtype) for name, spec in self.specs.items() if spec.needs_grad}
            return wanted | {name: zeros([1], dtype, self.device.place) for name, dtype in self.placeholders.items()}

    def give_no_sums(self) -> None:
        """The part of a rank whose batch is empty."""
        if self.ranks is not None:
            self.ranks.sum_gradients(np.zeros((2, self.specs["mean"].size), self.specs["mean"].dtype))

    def _gradients(self, grad: Tensor, saved: Tensors, create_graph: bool) -> dict[str, Tensor]:
        x, statistics = saved["x"], (saved["mean"], saved["variance"])
        if create_graph and self.count is not None and self.specs["x"].needs_grad:
            statistics = self._statistics_as_functions_of(x, self.count)
        gradients: dict[str, Tensor] = {}
        totals: Sequence[Tensor | None] = (None, None)
        if self.count is not None or any(spec.needs_grad for name, spec in self.specs.items() if name != "x"):
            sums = dispatch(SUMS, (x, grad, *statistics), (self.epsilon, self.channels_last))
            gradients["weight"], gradients["bias"] = sums
            if self.count is not None:
                totals = self._over_ranks(sums, create_graph)
        if self.specs["x"].needs_grad:
            options = self.epsilon, self.count or 1, self.channels_last
            gradients["x"] = dispatch(INPUT_GRADIENT, (x, grad, *statistics, saved.get("weight"), *totals), options)
        return gradients

    def _over_ranks(self, sums: Sequence[Tensor], create_graph: bool) -> Sequence[Tensor]:
        if self.ranks is None:
            return sums
        if create_graph:
            return [self.ranks.differentiable_sum(part) for part in sums]
        return self.ranks.sum_gradients(np.stack([part.numpy() for part in sums]))

    def _statistics_as_functions_of(self, x: Tensor, count: int) -> tuple[Tensor, Tensor]:
        local_mean, local_variance = dispatch(MOMENTS, (x,), (self.channels_last,))
        if self.ranks is None:
            return local_mean, local_variance
        share = self.specs["x"].size / self.specs["mean"].size / count
        # On the host, since this arithmetic is not guarded.
        local_mean, local_variance = transfer(local_mean, host_place()), transfer(local_variance, host_place())
        mean = self.ranks.differentiable_sum(local_mean * share)
        distance = local_mean - mean
        variance = self.ranks.differentiable_sum((local_variance + distance * distance) * share)
        return transfer(mean, self.device.place), transfer(variance, self.device.place)
