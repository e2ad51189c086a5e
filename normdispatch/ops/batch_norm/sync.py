"""Messages between the ranks of a sync batch norm, made so that ranks which are out of step find out.

Paddle pairs collectives by order alone, and gloo aborts the process when two sizes differ. So every message to a group
has one size, and begins with a header that each rank compares with everyone else's. The size grows to fit a wider layer
only after all ranks have agreed on that layer's header.
"""

from __future__ import annotations

import enum
import re
import weakref
import zlib
from collections import deque
from typing import Any, NamedTuple

import numpy as np
import paddle.distributed as dist
from paddle import Tensor

from normdispatch._paddle.devices import Device, collective_place, is_grad_enabled, is_on
from normdispatch._paddle.tensors import copy_to, from_values, tensor_dtype, to_array, wrap_array
from normdispatch.autograd.copies import linear_map
from normdispatch.dtypes import Array
from normdispatch.errors import SyncError, describe_exception
from normdispatch.ops.batch_norm.reference import Moments, merge
from normdispatch.verify.notices import warn_once

_FIRST_CAPACITY = 512  # These bytes hold two float32 values for each of 64 channels.
_MOST_RANKS_LISTED = 4
_NAMES_DIFFER = (
    "the sync batch norm layer that holds {} on this rank has another name on some other rank. That is harmless if a "
    "rank has built further layers. Otherwise the ranks are running different layers, and mixing their statistics."
)


class Phase(enum.IntEnum):
    FORWARD = 1
    BACKWARD = 2
    SECOND_ORDER = 3


class Header(NamedTuple):
    # All ranks must agree on these.
    phase: int
    channels: int
    payload_bytes: int
    forward_number: int  # This is the group's forward exchange that the message belongs to.
    # A layer is known by the number of its first forward exchange, since names differ between sound ranks if one of
    # them has built a further model. For that exchange it is 0, and the names' order has to do.
    layer: int = 0
    earlier_names: int = 0
    # These are this rank's own.
    name_hash: int = 0
    values_per_channel: int = 0
    needs_input_gradient: int = 0
    records_graph: int = 0

    def __str__(self) -> str:
        phase = Phase(self.phase).name.lower().replace("_", "-") if self.phase in list(Phase) else None
        if phase is None:
            return "a collective that is not ours"
        layer = f"the layer first seen in call {self.layer}" if self.layer else f"new layer {self.earlier_names}"
        return f"the {phase} of call {self.forward_number}, in {layer}, with {self.channels} channels"


_HEADER_BYTES = 8 * len(Header._fields)
_AGREED = slice(0, Header._fields.index("name_hash"))


class Gathered(NamedTuple):
    headers: Header  # Each field is an array with an entry for each rank.
    payloads: Array  # Its first axis is that of the ranks.


class Channel:
    """What one group of ranks has agreed on so far."""

    def __init__(self, group: Any) -> None:
        self._group = group
        self._capacity = _FIRST_CAPACITY
        self._forwards = 0
        self._layers: dict[int, int] = {}  # The keys are the ids of the running means.
        self._recent_names: deque[list[str]] = deque(maxlen=256)

    def forward_header(self, running_mean: Tensor, payload: Array) -> Header:
        header = Header(Phase.FORWARD, running_mean.shape[0], payload.nbytes, self._forwards + 1)
        if id(running_mean) in self._layers:
            return header._replace(layer=self._layers[id(running_mean)])
        name = _name_of(running_mean)
        earlier_names = sum(other < name for other in self._recent_names)
        return header._replace(earlier_names=earlier_names, name_hash=zlib.crc32(repr(name).encode()))

    def record_forward(self, running_mean: Tensor, gathered: Gathered) -> int:
        """Returns the layer's number."""
        self._forwards += 1
        if id(running_mean) not in self._layers:
            self._layers[id(running_mean)] = self._forwards
            weakref.finalize(running_mean, self._layers.pop, id(running_mean), None)
            self._recent_names.append(_name_of(running_mean))
            if np.ptp(gathered.headers.name_hash):
                warn_once("sync batch norm names", _NAMES_DIFFER.format(running_mean.name))
        return self._layers[id(running_mean)]

    def gather(self, header: Header, payload: Array, device: Device) -> Gathered:
        data = payload.reshape(-1).view(np.uint8)
        messages = self._all_gather(header, data if data.size <= self._capacity else data[:0], device)
        headers = np.ascontiguousarray(messages[:, :_HEADER_BYTES]).view(np.int64)
        self._check_in_step(headers)
        if data.size > self._capacity:
            self._capacity = -(-data.size // 8) * 8
            messages = self._all_gather(header, data, device)
        payloads = np.ascontiguousarray(messages[:, _HEADER_BYTES : _HEADER_BYTES + data.size])
        return Gathered(Header(*headers.T), payloads.view(payload.dtype).reshape(-1, *payload.shape))

    def _all_gather(self, header: Header, data: Array, device: Device) -> Array:
        # It travels as int32, which every communication library moves unchanged, whatever floats the device has.
        message = np.zeros(_HEADER_BYTES + self._capacity, np.uint8)
        message[:_HEADER_BYTES] = np.array(header, np.int64).view(np.uint8)
        message[_HEADER_BYTES : _HEADER_BYTES + data.size] = data
        ranks = self._group.nranks
        sent, received = wrap_array(message.view(np.int32)), wrap_array(np.zeros(ranks * message.size // 4, np.int32))
        if not is_on(sent, place := collective_place(self._group.backend, device)):
            sent, received = copy_to(sent, place), copy_to(received, place)
        try:
            dist.all_gather(received, sent, self._group)
            gathered: Array = to_array(received)
        except (RuntimeError, OSError) as error:
            raise SyncError(
                f"sync batch norm lost contact with another rank during {header}. That rank has died, is in "
                f"eval mode or has skipped this step. The running statistics are unchanged. "
                f"Cause: {describe_exception(error)}"
            ) from error
        return gathered.view(np.uint8).reshape(ranks, -1)

    def _check_in_step(self, headers: Array) -> None:
        if (headers[:, _AGREED] == headers[0, _AGREED]).all():
            return
        states: dict[str, list[int]] = {}
        for rank, header in zip(self._group.ranks, headers.tolist(), strict=True):
            states.setdefault(str(Header(*header)), []).append(rank)
        lines = [f"\n  {_listed(ranks)}: {state}" for state, ranks in list(states.items())[:_MOST_RANKS_LISTED]]
        raise SyncError(
            "the ranks of a sync batch norm are out of step, or differ in dtype. Every rank must run each layer's "
            f"forward and backward, in one order. The running statistics are unchanged.{''.join(lines)}"
        )


def _name_of(running_mean: Tensor) -> list[str]:
    """The name in a form that sorts in the order of creation. Only a parameter's name says anything about its layer."""
    return [part.zfill(12) for part in re.split(r"(\d+)", running_mean.name)] if running_mean.persistable else []


def _listed(ranks: list[int]) -> str:
    more = f" and {len(ranks) - _MOST_RANKS_LISTED} more" if len(ranks) > _MOST_RANKS_LISTED else ""
    return f"rank {', '.join(map(str, ranks[:_MOST_RANKS_LISTED]))}{more}"


_channels: weakref.WeakKeyDictionary[Any, Channel] = weakref.WeakKeyDictionary()


def check_group(group: Any) -> None:
    if group is not None and not isinstance(group, dist.communication.group.Group):
        raise TypeError(f"group must be a paddle.distributed group or None, not {type(group).__name__}")


def channel_to(group: Any) -> Channel | None:
    """None if there is no other rank to talk to."""
    if group is None:
        if not dist.is_initialized():
            if dist.get_world_size() > 1:
                raise SyncError("call paddle.distributed.init_parallel_env() before training a sync batch norm")
            return None
        group = dist.get_group()
    if dist.get_rank() not in group.ranks:
        raise ValueError(f"group has the ranks {group.ranks}, and this is rank {dist.get_rank()}")
    if len(group.ranks) == 1:
        return None
    return _channels.get(group) or _channels.setdefault(group, Channel(weakref.proxy(group)))


class Ranks:
    """One call's share of a sync batch norm. It merges on the host, so the device needs no float64."""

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
            total = self._sum(Phase.SECOND_ORDER, to_array(tensor))
            return from_values(total, tensor_dtype(tensor), tensor.place)

        return linear_map(local, summed, self.differentiable_sum, summed)

    def _sum(self, phase: Phase, local: Array) -> Array:
        header = self._header._replace(phase=phase, payload_bytes=local.nbytes)
        with np.errstate(invalid="ignore", over="ignore"):
            total: Array = self._channel.gather(header, local, self._device).payloads.sum(0, np.float64)
        return total
