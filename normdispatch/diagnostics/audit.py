"""Which of Paddle's own ops work on a device, found by running them in child processes."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from normdispatch.diagnostics.cure import Kernels, black_list_variable
from normdispatch.diagnostics.findings import CPU_FALLBACK, Primitive
from normdispatch.diagnostics.primitive_table import ROWS, VARIANTS
from normdispatch.diagnostics.primitive_table.row import Row
from normdispatch.diagnostics.workers import CHILD, Job, Outcome, Workers
from normdispatch.errors import printable
from normdispatch.testing.findings import HANG, RUNNING

# This maps each primitive to its row, in the order of the report.
ROW_OF = {name: row for row in (ROWS | VARIANTS).values() for name in (row.name, row.backward_name)}


def audit_primitives(
    workers: Workers, device: str, skipped_ops: Collection[str] = (), rows: Mapping[str, Row] = ROWS
) -> tuple[Primitive, ...]:
    """Try each primitive, except the backward of a faulty forward and the further forms of an op that hung."""
    variable = black_list_variable(device)
    black_list = workers.value_of(variable).split(",") if variable else []
    by_op: dict[str, list[str]] = {}
    for row in rows.values():
        if row.op not in skipped_ops:
            by_op.setdefault(row.op, []).append(row.name)

    found: dict[str, Primitive] = {}
    waiting = list(by_op.values())
    while waiting:
        jobs = [Job(f"{CHILD}.primitives:audit", [device, names, black_list]) for names in waiting]
        # All the probes take less time than starting a second child.
        outcomes = workers.run(f"Paddle's ops on {device}", jobs, alone=True)
        unfinished = []
        for names, outcome in zip(waiting, outcomes, strict=True):
            found |= {primitive.name: primitive for primitive in _primitives(outcome, names)}
            if outcome.failure != HANG and (rest := [name for name in names if name not in found]):
                unfinished.append(rest)
        waiting = unfinished
    return in_order(found.values())


def list_kernels(workers: Workers, device: str) -> Kernels:
    (outcome,) = workers.run(f"{device}: kernels", [Job(f"{CHILD}.jobs:device_kernels", [device])])
    return Kernels(device, outcome.value or [])


def wrong_signatures(workers: Workers, device: str) -> tuple[str, ...] | None:
    (outcome,) = workers.run(f"{device}: signatures", [Job(f"{CHILD}.jobs:wrong_signatures", [device])])
    return None if outcome.value is None else tuple(map(printable, outcome.value))


def untried_kernels(kernels: Kernels, primitives: Collection[Primitive]) -> tuple[str, ...]:
    """A primitive that went to the CPU says nothing of the device's kernel."""
    tried = {op for it in primitives if it.status != CPU_FALLBACK for op in ROW_OF[it.name].op_of(it.name).split(",")}
    return tuple(sorted({it.listed for group in kernels.groups.values() for it in group} - tried))


def in_order(primitives: Collection[Primitive]) -> tuple[Primitive, ...]:
    by_name = {primitive.name: primitive for primitive in primitives}
    return tuple(by_name[name] for name in ROW_OF if name in by_name)


def _primitives(outcome: Outcome, names: list[str]) -> list[Primitive]:
    found = [it for it in outcome.notes if it.status != RUNNING]
    if outcome.failure is None:
        return found
    last = [Primitive(names[0], RUNNING), *(it for it in outcome.notes if it.status == RUNNING)][-1]
    detail = last.detail + outcome.detail
    if outcome.failure == HANG and ROW_OF[last.name].name != names[-1]:
        detail += "; its other forms were not tried"
    return [*found, Primitive(last.name, outcome.failure, detail)]
