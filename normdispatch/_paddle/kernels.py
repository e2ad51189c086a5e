"""Which kernels Paddle has for a device, and which a piece of code launches. Only child processes ask."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from paddle import _C_ops
from paddle.base import core

_LAUNCH, _CALL_IN_PLACE = " kernel launch", "_ dygraph"

# Every eager call of a custom op goes through one of these functions.
CUSTOM_OP_CALLERS = [(it, "_run_custom_op") for it in (_C_ops, core.eager) if hasattr(it, "_run_custom_op")]


def kernels_by_device() -> dict[str, set[str]]:
    """Return the names that a black list takes, by type of device. Strided kernels, being views, are left out."""
    found: dict[str, set[str]] = {}
    for name, keys in core._get_all_register_op_kernels().items():
        for key in keys:
            if "STRIDED" not in key:
                device = key.partition("Place(")[2].partition(")")[0].partition(":")[0].lower()
                found.setdefault(device, set()).add(name)
    return found


def launched_name(listed_name: str) -> str:
    """A black list takes the legacy names, such as matmul_v2 for matmul."""
    return str(core._get_phi_kernel_name(listed_name))


def trace_launches() -> Callable[[], dict[str, bool]]:
    """Start Paddle's profiler, and return the function that stops it.

    That gives the kernels in order of their first launch, each with whether Python called it in place.
    """
    options = core.ProfilerOptions()
    options.trace_switch = 1  # This is the host alone.
    profiler = core._Profiler.create(options, [])
    profiler.prepare()
    profiler.start()

    def events(node: Any) -> Iterator[tuple[int, str]]:
        yield node.start_ns, node.name
        for child in node.children_node:
            yield from events(child)

    def stop() -> dict[str, bool]:
        result = profiler.stop()  # It owns the nodes.
        ordered = sorted(event for thread in result.get_data().values() for event in events(thread))
        names = dict.fromkeys(name for _, name in ordered)
        launched = (name.removesuffix(_LAUNCH) for name in names if name.endswith(_LAUNCH))
        return {name: name + _CALL_IN_PLACE in names for name in launched}

    return stop


def parameters_of(optimizer: Any) -> list[Any]:
    with contextlib.suppress(AttributeError, TypeError):
        return [it for group in optimizer._param_groups for it in (group["params"] if type(group) is dict else [group])]
    return []
