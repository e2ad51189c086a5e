"""Which of Paddle's own ops work on a device, found by running them in child processes."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence

from normdispatch.diagnostics.children import ERROR, HANG, Children, Job, Outcome
from normdispatch.diagnostics.findings import CPU_FALLBACK, RAISES, Primitive
from normdispatch.diagnostics.machine import device_type
from normdispatch.diagnostics.probes.primitive_table import ROWS

_PROBE = "normdispatch.diagnostics.probes.primitives:audit"
_KERNEL_NAMES = "normdispatch.diagnostics.probes.survey:kernel_names"
_BLACK_LISTS = {"cpu": None, "gpu": None, "dcu": None, "ipu": None, "xpu": "XPU_BLACK_LIST"}

# This maps each primitive to its row, in the order of the report.
ROW_OF = {name: row for row in ROWS.values() for name in (row.name, row.backward_name)}


def black_list_variable(device: str) -> str | None:
    """Return the variable that lists the ops which Paddle runs on the CPU instead of this device, if it has one."""
    return _BLACK_LISTS.get(device_type(device), "CUSTOM_DEVICE_BLACK_LIST")


def value_in(children: Children, variable: str) -> str:
    return children.environment.get(variable, os.environ.get(variable, ""))


def audit_primitives(children: Children, device: str, skipped_ops: Collection[str] = ()) -> tuple[Primitive, ...]:
    """Try each primitive, except the backward of a faulty forward and the further forms of an op that hung."""
    variable = black_list_variable(device)
    arguments = {"device": device, "black_list": value_in(children, variable).split(",") if variable else []}
    by_op: dict[str, list[str]] = {}
    for row in ROWS.values():
        if row.op not in skipped_ops:
            by_op.setdefault(row.op, []).append(row.name)

    found: dict[str, Primitive] = {}
    waiting = list(by_op.values())
    while waiting:
        jobs = [Job(_PROBE, {**arguments, "names": names}) for names in waiting]
        # All the probes take less time than starting a second child.
        outcomes = children.run(f"Paddle's ops on {device}", jobs, most_children=1)
        unfinished = []
        for names, outcome in zip(waiting, outcomes, strict=True):
            found |= {primitive.name: primitive for primitive in _primitives(outcome, names)}
            if outcome.failure != HANG and (rest := [name for name in names if name not in found]):
                unfinished.append(rest)
        waiting = unfinished
    return in_order(found.values())


def list_kernels(children: Children, device: str) -> list[str]:
    (outcome,) = children.run(f"{device}: kernels", [Job(_KERNEL_NAMES, {"device": device})])
    return outcome.value or []


def untried_kernels(kernels: Sequence[str], primitives: Collection[Primitive]) -> tuple[str, ...]:
    """A primitive that went to the CPU says nothing of the device's kernel."""
    tried = {op for it in primitives if it.status != CPU_FALLBACK for op in ROW_OF[it.name].op_of(it.name).split(",")}
    return tuple(kernel for kernel in kernels if kernel not in tried)


def in_order(primitives: Collection[Primitive]) -> tuple[Primitive, ...]:
    by_name = {primitive.name: primitive for primitive in primitives}
    return tuple(by_name[name] for name in ROW_OF if name in by_name)


def _primitives(outcome: Outcome, names: list[str]) -> list[Primitive]:
    found = [Primitive(**note["found"]) for note in outcome.notes if "found" in note]
    if outcome.failure is None:
        return found
    attempts = [note for note in outcome.notes if "trying" in note]
    name, size = (attempts[-1]["trying"], attempts[-1]["size"]) if attempts else (names[0], "small")
    detail = ("on large tensors " if size == "large" else "") + outcome.detail
    if outcome.failure == HANG and ROW_OF[name].name != names[-1]:
        detail += "; its other forms were not tried"
    return [*found, Primitive(name, RAISES if outcome.failure == ERROR else outcome.failure, detail)]
