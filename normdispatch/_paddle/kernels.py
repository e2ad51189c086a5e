"""Which kernels Paddle has for a device, and which a piece of code launches. Only child processes ask."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from paddle.base import core

_LAUNCH = " kernel launch"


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


def trace_launches() -> Callable[[], list[str]]:
    """Start Paddle's profiler. The returned function stops it, and gives the kernels in order of their first launch."""
    options = core.ProfilerOptions()
    options.trace_switch = 1  # This is the host alone.
    profiler = core._Profiler.create(options, [])
    profiler.prepare()
    profiler.start()

    def events(node: Any) -> Iterator[tuple[int, str]]:
        yield node.start_ns, node.name
        for child in node.children_node:
            yield from events(child)

    def stop() -> list[str]:
        result = profiler.stop()  # It owns the nodes.
        ordered = sorted(event for thread in result.get_data().values() for event in events(thread))
        return list(dict.fromkeys(name.removesuffix(_LAUNCH) for _, name in ordered if name.endswith(_LAUNCH)))

    return stop


def parameters_of(optimizer: Any) -> list[Any]:
    with contextlib.suppress(AttributeError, TypeError):
        return [it for group in optimizer._param_groups for it in (group["params"] if type(group) is dict else [group])]
    return []


def launch(name: str, *arguments: Any) -> Any:
    """Run one kernel, for an op whose public function runs others too. The arguments are those of Paddle's ops.yaml."""
    return getattr(core.eager.ops, name)(*arguments)
