"""The forward of one checked batch norm call: statistics, their exchange, the result, and its gradient."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from paddle import Tensor

from normdispatch.dispatch import gradients
from normdispatch.dispatch.arguments import SYMBOLIC
from normdispatch.dispatch.configuration import backend_scope
from normdispatch.dispatch.contract import TensorSpec
from normdispatch.dispatch.copies import distinct_copy, make_contiguous
from normdispatch.dispatch.device import Device
from normdispatch.dispatch.dispatcher import dispatch
from normdispatch.dispatch.empty import empty_outputs
from normdispatch.dispatch.errors import SyncError
from normdispatch.dispatch.paddle_private import is_grad_enabled, tensor_dtype, view
from normdispatch.dispatch.tensors import zeros
from normdispatch.ops.batch_norm.backward import Backward
from normdispatch.ops.batch_norm.definition import MOMENTS, NORMALISE
from normdispatch.ops.batch_norm.exchange import Channel
from normdispatch.ops.batch_norm.ranks import Ranks
from normdispatch.ops.batch_norm.reference import Moments
from normdispatch.ops.batch_norm.running import update_running
from normdispatch.ops.batch_norm.training import TRAINING


@dataclass(frozen=True)
class Forward:
    tensors: dict[str, Tensor]  # x, running_mean, running_var, and weight and bias if given
    specs: dict[str, TensorSpec]
    device: Device
    epsilon: float
    momentum: float
    channels_last: bool

    def with_global_statistics(self) -> Tensor:
        statistics = self._running[0].detach(), self._running[1].detach()
        if self._leaves_gradients_to_paddle() or not self._needs_grad():
            return self._normalise(self.tensors["x"], *statistics)
        with self.device.isolated():
            # Copies, because training may update these in place before our backward runs.
            statistics = distinct_copy(statistics[0]), distinct_copy(statistics[1])
            y = self._normalise(self.tensors["x"], *statistics)
        return self._attach(y, statistics, None, None)

    def with_batch_statistics(self, channel: Channel | None) -> Tensor:
        by_paddle = self._leaves_gradients_to_paddle()
        if by_paddle and channel is not None:
            raise SyncError(
                "sync batch norm cannot train in a traced graph, or on a Paddle release that fails our self-test. "
                "Use eager mode or to_static(full_graph=False), and call eval() before exporting."
            )
        count = self._count()
        fused = None
        if channel is None and not by_paddle and count > 1 and self.specs["x"].size:
            operands = self.tensors["x"], self.tensors.get("weight"), self.tensors.get("bias")
            fused = dispatch(TRAINING, operands, (self.epsilon, self.channels_last))
        if fused is None:
            y, (mean, variance), count = self._by_steps(channel, by_paddle, count)
        else:
            y, mean, variance = fused
        with self.device.isolated():
            update_running(self._running, (mean.detach(), variance.detach()), self.momentum, count)
        return y

    def _by_steps(
        self, channel: Channel | None, by_paddle: bool, count: int
    ) -> tuple[Tensor, tuple[Tensor, Tensor], int]:
        ranks = None
        with self.device.isolated(by_paddle and is_grad_enabled()):
            x = self.tensors["x"] if by_paddle else make_contiguous(self.tensors["x"])
            statistics = dispatch(MOMENTS, (x,), (self.channels_last,))
        if channel is not None:
            local = Moments(count, *(np.asarray(part.numpy()) for part in statistics))
            ranks = Ranks(channel, self.device, self._running[0], local, self.specs["x"].needs_grad)
            count, statistics = ranks.count, (ranks.mean, ranks.variance)
        with self.device.isolated(by_paddle and is_grad_enabled()):
            y = self._normalise(x, *statistics)
        if not by_paddle:
            y = self._attach(y, statistics, count, ranks if ranks is not None and ranks.meet_in_backward else None)
        return y, statistics, count

    @property
    def _running(self) -> tuple[Tensor, Tensor]:
        return self.tensors["running_mean"], self.tensors["running_var"]

    def _count(self) -> int:
        """The values per channel on this rank, or -1 while that is not known."""
        shape = list(self.specs["x"].shape)
        del shape[-1 if self.channels_last else 1]
        return -1 if -1 in shape else math.prod(shape)

    def _needs_grad(self) -> bool:
        return bool(self._trainable())

    def _leaves_gradients_to_paddle(self) -> bool:
        return self.device is SYMBOLIC or (self._needs_grad() and not gradients.CAN_ATTACH)

    def _normalise(self, x: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        operands = x, mean, variance, self.tensors.get("weight"), self.tensors.get("bias")
        return dispatch(NORMALISE, operands, (self.epsilon, self.channels_last))

    def _attach(self, y: Tensor, statistics: tuple[Tensor, Tensor], count: int | None, ranks: Ranks | None) -> Tensor:
        inputs = self._trainable() if ranks is None else self._inputs_of_every_rank()
        if not inputs:
            return y
        saved: dict[str, Tensor] = {name: self.tensors[name] for name in ("x", "weight") if name in self.tensors}
        specs = {name: spec for name, spec in self.specs.items() if not name.startswith("running")}
        for name, statistic in zip(("mean", "variance"), statistics, strict=True):
            saved[name], specs[name] = statistic, TensorSpec(tuple(statistic.shape), tensor_dtype(statistic))
        placeholders = {name: tensor_dtype(tensor) for name, tensor in inputs.items() if name not in specs}
        backward = Backward(
            specs, placeholders, self.device, self.epsilon, self.channels_last, count, ranks, backend_scope.get()
        )
        if not self.specs["x"].size:
            return empty_outputs({"y": self.specs["x"]}, self.device, inputs, backward.give_no_sums)["y"]
        if ranks is None:
            return gradients.attach({"y": y}, inputs, saved, backward)["y"]
        # An empty rank has one more node on either side, which these views match.
        with self.device.isolated(grad=True):
            inputs |= {"x": view(inputs["x"])} if "x" in inputs else {}
            return view(gradients.attach({"y": y}, inputs, saved, backward)["y"])

    def _trainable(self) -> dict[str, Tensor]:
        return {name: self.tensors[name] for name, spec in self.specs.items() if spec.needs_grad}

    def _inputs_of_every_rank(self) -> dict[str, Tensor]:
        """Always three, with a placeholder for each that does not train.

        A rank that trains nothing here must still give the others its sums. And Paddle orders the backward of parallel
        branches by their depth, so that must be the same on every rank.
        """
        trainable = self._trainable()
        inputs: dict[str, Tensor] = {}
        for name in ("x", "weight", "bias"):
            if name in trainable:
                inputs[name] = trainable[name]
            else:
                placeholder = zeros([1], self.specs.get(name, self.specs["running_mean"]).dtype, self.device.place)
                placeholder.stop_gradient = False
                inputs[f"placeholder for {name}"] = placeholder
        return inputs
