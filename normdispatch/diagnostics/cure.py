"""The settings that can cure a device's faults, and the rules on what may be advised."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from normdispatch.testing.machine import device_type

# Paddle never sends these to the CPU for a view, and raises if they are listed.
VIEW_KERNELS = "contiguous", "strided_copy", "fill"

DISABLE = "NORMDISPATCH_DISABLE"
_BLACK_LISTS = {"cpu": None, "gpu": None, "dcu": None, "ipu": None, "xpu": "XPU_BLACK_LIST"}


class DeviceKernel(NamedTuple):
    listed: str  # A black list takes this name, such as matmul_v2_grad.
    launched: str  # Paddle's profiler gives this one, such as matmul_grad.
    is_on_cpu: bool


class Remedy(NamedTuple):
    """Entries to add to a variable that holds a list."""

    variable: str
    entries: tuple[str, ...]


def black_list_variable(device: str) -> str | None:
    """Return the variable that lists the ops which Paddle runs on the CPU instead of this device, if it has one."""
    return _BLACK_LISTS.get(device_type(device), "CUSTOM_DEVICE_BLACK_LIST")


class Kernels:
    """A device's kernels. A forward kernel and its gradients form a group, which has the forward's launched name.

    A group moves to the CPU as one, because a device saves other tensors for the gradient than the CPU does.
    """

    def __init__(self, device: str, kernels: Iterable[DeviceKernel]) -> None:
        self.variable = black_list_variable(device)
        self.groups: dict[str, list[DeviceKernel]] = {}
        for kernel in sorted(kernels, key=lambda it: len(it.launched)):
            self.groups.setdefault(_group_of(kernel.launched), []).append(kernel)
        on_cpu = (name for name, group in self.groups.items() if all(it.is_on_cpu for it in group))
        self.movable = [name for name in on_cpu if self.variable and name not in VIEW_KERNELS]
        # An XPU keeps a kernel unless both of its names are listed.
        self._spellings = 2 if device_type(device) == "xpu" else 1

    def entries(self, groups: Iterable[str]) -> list[str]:
        """Return what the black list needs to move these groups."""
        kernels = (kernel for name in groups for kernel in self.groups[name])
        return list(dict.fromkeys(name for it in kernels for name in (it.listed, it.launched)[: self._spellings]))

    def name(self, group: str, gradient: bool = False) -> str:
        """Return the listed name of the group's forward or gradient, or of the other if the device has only that."""
        return min(self.groups[group], key=lambda it: (it.launched != group) != gradient).listed

    def launched(self, listed: str | None) -> str:
        """Return the other name of a kernel that a black list names, or nothing if the device has no such kernel."""
        return next((it.launched for group in self.groups.values() for it in group if it.listed == listed), "")

    def listed(self, launched: str | None) -> str | None:
        """A black list knows a kernel by its older name."""
        return next((it.listed for group in self.groups.values() for it in group if it.launched == launched), launched)

    def groups_of(self, launched: Iterable[str]) -> list[str]:
        return [name for name in dict.fromkeys(map(_group_of, launched)) if name in self.groups]


def _group_of(launched: str) -> str:
    return re.sub(r"(_double|_triple)?_grad$", "", launched)


def variables_for(remedies: Collection[Remedy], value_of: Callable[[str], str]) -> dict[str, str]:
    """Each list keeps the entries that it has now."""
    lists: dict[str, list[str]] = {}
    for variable, entries in remedies:
        lists.setdefault(variable, value_of(variable).split(",")).extend(entries)
    return {variable: ",".join(dict.fromkeys(filter(None, lists[variable]))) for variable in sorted(lists)}
