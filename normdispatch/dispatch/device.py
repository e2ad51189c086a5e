"""The device of a tensor. Any plug-in's name is a device; there is no list of them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from paddle import Tensor

from normdispatch.dispatch.errors import printable
from normdispatch.dispatch.paddle_private import Isolated, is_on

CPU = "cpu"


@dataclass(frozen=True)
class Device:
    name: str
    index: int = 0
    place: Any = field(default=None, compare=False, repr=False)

    def __str__(self) -> str:
        return self.name if self.name == CPU else f"{self.name}:{self.index}"

    def holds(self, tensor: Tensor) -> bool:
        return is_on(tensor, self.place)

    def isolated(self, grad: bool = False) -> Isolated:
        """Paddle runs an op on the *current* card, whichever card its inputs are on, so make that this one."""
        return Isolated(card_of(self), grad)


def card_of(device: Device) -> Any:
    """The place that must be current while ops run on the device's tensors, if any."""
    return None if device.name == CPU else device.place


def device_of(tensor: Tensor) -> Device:
    """The tensor must be allocated."""
    place = tensor.place
    if place.is_cpu_place():
        return Device(CPU, 0, place)
    if place.is_custom_place():
        return Device(printable(place.custom_device_type()).lower(), place.custom_device_id(), place)
    name, _, index = str(place).removeprefix("Place(").removesuffix(")").partition(":")
    return Device(name, int(index or 0), place)
