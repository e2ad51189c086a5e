"""The backward of one batch norm call: local sums, their exchange, and the input's gradient."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from paddle import Tensor

from normdispatch.dispatch.arguments import check_unchanged_since_forward
from normdispatch.dispatch.configuration import resumed_scope
from normdispatch.dispatch.contract import TensorSpec
from normdispatch.dispatch.copies import differentiable_operand, make_contiguous
from normdispatch.dispatch.device import Device
from normdispatch.dispatch.dispatcher import dispatch
from normdispatch.dispatch.op import Tensors
from normdispatch.dispatch.tensors import zeros
from normdispatch.ops.batch_norm import composed
from normdispatch.ops.batch_norm.definition import INPUT_GRADIENT, SUMS
from normdispatch.ops.batch_norm.ranks import Ranks
from normdispatch.ops.primitives import cast

# The name of a stand-in input, for a rank that trains nothing here but must still give the others its sums.
SUMMONS = "summons"


@dataclass(frozen=True)
class Backward:
    specs: Mapping[str, TensorSpec]  # of x, weight, bias, mean and variance
    device: Device
    epsilon: float
    channels_last: bool
    count: int | None  # the values per channel on all ranks; None under global statistics
    ranks: Ranks | None  # None unless they meet in backward
    scope: tuple[str, ...] | None

    def __call__(self, grads: Tensors, saved: Tensors, create_graph: bool) -> Tensors:
        check_unchanged_since_forward(saved, self.specs, self.device)
        with self.device.isolated(create_graph), resumed_scope(self.scope):
            steps = self._differentiable if create_graph else self._dispatched
            dx, dweight, dbias = steps(make_contiguous(grads["y"]), saved)
            gradients = {"x": dx, "weight": dweight, "bias": dbias}
            wanted = {name: cast(gradients[name], spec.dtype) for name, spec in self.specs.items() if spec.needs_grad}
            return wanted or {SUMMONS: zeros([1], "float32", self.device.place)}

    def _dispatched(self, grad: Tensor, saved: Tensors) -> tuple[Tensor | None, ...]:
        operands = make_contiguous(saved["x"]), grad, saved["mean"], saved["variance"]
        dx = dweight = dbias = None
        if self.count is not None or any(spec.needs_grad for name, spec in self.specs.items() if name != "x"):
            dweight, dbias = dispatch(SUMS, operands, (self.epsilon, self.channels_last))
        totals = (None, None) if self.count is None else (dweight, dbias)
        if self.ranks is not None and dweight is not None and dbias is not None:
            totals = tuple(self.ranks.sum_gradients(np.stack([dweight.numpy(), dbias.numpy()])))
        if self.specs["x"].needs_grad:
            options = self.epsilon, self.count or 1, self.channels_last
            dx = dispatch(INPUT_GRADIENT, (*operands, saved.get("weight"), *totals), options)
        return dx, dweight, dbias

    def _differentiable(self, grad: Tensor, saved: Tensors) -> tuple[Tensor | None, ...]:
        grad, saved = differentiable_operand(grad), {name: differentiable_operand(t) for name, t in saved.items()}
        x, statistics = saved["x"], (saved["mean"], saved["variance"])
        layout = {"channels_last": self.channels_last}
        if self.count is not None and self.specs["x"].needs_grad:
            statistics = self._statistics_as_functions_of(x, self.count)
        dweight, dbias = composed.sums(x, grad, *statistics, self.epsilon, **layout)
        totals = (None, None) if self.count is None else (self._over_ranks(dweight), self._over_ranks(dbias))
        operands = x, grad, *statistics, saved.get("weight"), totals[0], totals[1], self.epsilon, self.count or 1
        return composed.input_gradient(*operands, **layout), dweight, dbias

    def _statistics_as_functions_of(self, x: Tensor, count: int) -> tuple[Tensor, Tensor]:
        local_mean, local_variance = composed.moments(x, channels_last=self.channels_last)
        share = self.specs["x"].size / self.specs["mean"].size / count
        mean = self._over_ranks(local_mean * share)
        distance = local_mean - mean
        return mean, self._over_ranks((local_variance + distance * distance) * share)

    def _over_ranks(self, local: Tensor) -> Tensor:
        return local if self.ranks is None else self.ranks.differentiable_sum(local)
