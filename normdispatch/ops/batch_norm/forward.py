"""The forward of one checked batch norm call: statistics, their exchange, the result, and its gradient."""

from __future__ import annotations

from typing import Any

import numpy as np
from paddle import Tensor

from normdispatch.dispatch import gradients
from normdispatch.dispatch.arguments import SYMBOLIC
from normdispatch.dispatch.configuration import backend_scope
from normdispatch.dispatch.contract import TensorSpec
from normdispatch.dispatch.copies import distinct_copy, make_contiguous
from normdispatch.dispatch.device import card_of
from normdispatch.dispatch.dispatcher import dispatch
from normdispatch.dispatch.empty import empty_outputs
from normdispatch.dispatch.errors import SyncError
from normdispatch.dispatch.op import Tensors
from normdispatch.dispatch.paddle_private import call_isolated, is_grad_enabled, tensor_dtype, view
from normdispatch.dispatch.tensors import zeros
from normdispatch.ops.batch_norm.arguments import NAMES, Operands, checked_signature
from normdispatch.ops.batch_norm.backward import Backward
from normdispatch.ops.batch_norm.definition import MOMENTS, NORMALISE
from normdispatch.ops.batch_norm.exchange import Channel
from normdispatch.ops.batch_norm.ranks import Ranks
from normdispatch.ops.batch_norm.reference import Moments
from normdispatch.ops.batch_norm.running import update_running
from normdispatch.ops.batch_norm.training import TRAINING


class Forward:
    __slots__ = ("operands", "signature")

    def __init__(self, operands: Operands, options: tuple[Any, ...]) -> None:
        self.operands, self.signature = operands, checked_signature(operands, options)

    def with_global_statistics(self) -> Tensor:
        x, running_mean, running_var, _, _ = self.operands
        statistics = running_mean.detach(), running_var.detach()
        if not self.signature.trainable or self._leaves_gradients_to_paddle():
            return self._normalise(x, *statistics)
        with self.signature.device.isolated():
            # Copies, because training may update these in place before our backward runs.
            statistics = distinct_copy(statistics[0]), distinct_copy(statistics[1])
            y = self._normalise(x, *statistics)
        return self._attach(y, statistics, None, None)

    def with_batch_statistics(self, channel: Channel | None) -> Tensor:
        signature, (x, running_mean, running_var, weight, bias) = self.signature, self.operands
        by_paddle = self._leaves_gradients_to_paddle()
        if by_paddle and channel is not None:
            raise SyncError(
                "sync batch norm cannot train in a traced graph, or on a Paddle release that fails our self-test. "
                "Use eager mode or to_static(full_graph=False), and call eval() before exporting."
            )
        count, fused = signature.per_channel, None
        if channel is None and not by_paddle and count > 1 and signature.specs["running_mean"].shape[0]:
            fused = dispatch(TRAINING, (x, weight, bias), (signature.epsilon, signature.channels_last))
        if fused is None:
            y, (mean, variance), count = self._by_steps(channel, by_paddle)
            mean, variance = mean.detach(), variance.detach()
        else:
            y, mean, variance = fused
        running = running_mean, running_var
        call_isolated(card_of(signature.device), False, update_running, running, (mean, variance), signature, count)
        return y

    def _by_steps(self, channel: Channel | None, by_paddle: bool) -> tuple[Tensor, tuple[Tensor, Tensor], int]:
        signature, (x, running_mean, *_) = self.signature, self.operands
        count, ranks = signature.per_channel, None
        with signature.device.isolated(by_paddle and is_grad_enabled()):
            x = x if by_paddle else make_contiguous(x)
            statistics = dispatch(MOMENTS, (x,), (signature.channels_last,))
        if channel is not None:
            local = Moments(count, *(np.asarray(part.numpy()) for part in statistics))
            ranks = Ranks(channel, signature.device, running_mean, local, "x" in signature.trainable)
            count, statistics = ranks.count, (ranks.mean, ranks.variance)
        with signature.device.isolated(by_paddle and is_grad_enabled()):
            y = self._normalise(x, *statistics)
        if not by_paddle:
            y = self._attach(y, statistics, count, ranks if ranks is not None and ranks.meet_in_backward else None)
        return y, statistics, count

    def _leaves_gradients_to_paddle(self) -> bool:
        return self.signature.device is SYMBOLIC or (bool(self.signature.trainable) and not gradients.CAN_ATTACH)

    def _normalise(self, x: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        options = self.signature.epsilon, self.signature.channels_last
        return dispatch(NORMALISE, (x, mean, variance, *self.operands[3:]), options)

    def _attach(self, y: Tensor, statistics: tuple[Tensor, Tensor], count: int | None, ranks: Ranks | None) -> Tensor:
        signature, tensors = self.signature, dict(zip(NAMES, self.operands, strict=True))
        inputs = {name: tensors[name] for name in signature.trainable}
        if ranks is not None:
            inputs = self._inputs_of_every_rank(inputs)
        if not inputs:
            return y
        specs = {name: spec for name, spec in signature.specs.items() if not name.startswith("running")}
        saved: dict[str, Tensor] = {name: tensors[name] for name in ("x", "weight") if name in specs}
        for name, statistic in zip(("mean", "variance"), statistics, strict=True):
            saved[name], specs[name] = statistic, TensorSpec(tuple(statistic.shape), tensor_dtype(statistic))
        placeholders = {name: tensor_dtype(tensor) for name, tensor in inputs.items() if name not in specs}
        device, scope = signature.device, backend_scope.get()
        backward = Backward(
            specs, placeholders, device, signature.epsilon, signature.channels_last, count, ranks, scope
        )
        if not specs["x"].size:
            return empty_outputs({"y": specs["x"]}, device, inputs, backward.give_no_sums)["y"]
        if ranks is None:
            return gradients.attach({"y": y}, inputs, saved, backward)["y"]
        # An empty rank has one more node on either side, which these views match.
        with device.isolated(grad=True):
            inputs |= {"x": view(inputs["x"])} if "x" in inputs else {}
            return view(gradients.attach({"y": y}, inputs, saved, backward)["y"])

    def _inputs_of_every_rank(self, trainable: Tensors) -> dict[str, Tensor]:
        """Always three, with a placeholder for each that does not train.

        A rank that trains nothing here must still give the others its sums. And Paddle orders the backward of parallel
        branches by their depth, so that must be the same on every rank.
        """
        specs = self.signature.specs
        inputs: dict[str, Tensor] = {}
        for name in ("x", "weight", "bias"):
            if name in trainable:
                inputs[name] = trainable[name]
            else:
                placeholder = zeros([1], specs.get(name, specs["running_mean"]).dtype, self.signature.device.place)
                placeholder.stop_gradient = False
                inputs[f"placeholder for {name}"] = placeholder
        return inputs
