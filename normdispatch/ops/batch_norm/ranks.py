"""One call's share of a sync batch norm: merging the ranks' statistics, and later their gradient sums."""

from __future__ import annotations

import numpy as np
from paddle import Tensor

from normdispatch.dispatch.copies import relay
from normdispatch.dispatch.device import Device
from normdispatch.dispatch.dtypes import Array
from normdispatch.dispatch.errors import SyncError
from normdispatch.dispatch.paddle_private import is_grad_enabled, tensor_dtype
from normdispatch.dispatch.tensors import from_values
from normdispatch.ops.batch_norm.exchange import Channel, Phase
from normdispatch.ops.batch_norm.reference import Moments, merge


class Ranks:
    """Merging is in float64 on the host, where the headers are read anyway, so the device needs no float64."""

    def __init__(
        self, channel: Channel, device: Device, running_mean: Tensor, local: Moments, needs_input_gradient: bool
    ) -> None:
        self._channel, self._device = channel, device
        payload = np.stack([local.mean, local.variance])
        header = channel.forward_header(running_mean, payload)._replace(
            values_per_channel=local.values, needs_input_gradient=needs_input_gradient, records_graph=is_grad_enabled()
        )
        gathered = channel.gather(header, payload, device)
        self._header = header._replace(layer=channel.record_forward(running_mean, gathered), earlier_names=0)
        counts, needs = np.asarray(gathered.headers.values_per_channel), gathered.headers.needs_input_gradient

        # The sums of the gradient matter only to an input's gradient, but then every rank must give its own.
        self.meet_in_backward = bool(np.any(needs))
        if self.meet_in_backward and not np.all(gathered.headers.records_graph):
            raise SyncError("some ranks of a sync batch norm need gradients, while others run under no_grad")
        self._are_alike = bool(np.all(needs) and counts.all())
        self.count = int(counts.sum())
        with np.errstate(invalid="ignore", over="ignore"):
            merged = merge(counts, gathered.payloads[:, 0], gathered.payloads[:, 1]) if self.count else payload
        self.mean, self.variance = (from_values(values, payload.dtype.name, device.place) for values in merged)

    def sum_gradients(self, local: Array) -> list[Tensor]:
        return [from_values(row, local.dtype.name, self._device.place) for row in self._sum(Phase.BACKWARD, local)]

    def differentiable_sum(self, local: Tensor) -> Tensor:
        """The sum over the ranks, whose gradient is such a sum too."""
        if not self._are_alike:
            raise SyncError("create_graph through a sync batch norm needs a non-empty, trainable input on every rank")

        def summed(tensor: Tensor) -> Tensor:
            total = self._sum(Phase.SECOND_ORDER, tensor.numpy())
            return from_values(total, tensor_dtype(tensor), tensor.place)

        return relay(local, summed, self.differentiable_sum)

    def _sum(self, phase: Phase, local: Array) -> Array:
        header = self._header._replace(phase=phase, payload_bytes=local.nbytes)
        with np.errstate(invalid="ignore", over="ignore"):
            total: Array = self._channel.gather(header, local, self._device).payloads.sum(0, np.float64)
        return total
