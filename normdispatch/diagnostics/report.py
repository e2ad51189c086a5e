"""The capability report: what each device can really do."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from normdispatch.diagnostics.advice import find_advice
from normdispatch.diagnostics.audit import audit_primitives, list_kernels, untried_kernels
from normdispatch.diagnostics.children import Children, Job
from normdispatch.diagnostics.document import Block, Printable
from normdispatch.diagnostics.findings import FATAL, OK, UNTESTED, Cell, DeviceReport, Loss, ProductSpeed, Timing
from normdispatch.diagnostics.machine import (
    Cases,
    Machine,
    Names,
    asks_for_cpu,
    choose_cases,
    choose_dtypes,
    survey_machine,
)
from normdispatch.diagnostics.mkl import compare_products, time_tuned_product
from normdispatch.diagnostics.report_layout import lay_out_report
from normdispatch.diagnostics.trials import Group, Trial, run_groups
from normdispatch.dispatch.contract import BACKWARD, FORWARD
from normdispatch.dtypes import FLOATS
from normdispatch.errors import SettingError


@dataclass(frozen=True, repr=False)
class Report(Printable):
    machine: Machine
    devices: tuple[DeviceReport, ...]
    notes: tuple[str, ...] = ()

    def blocks(self, in_full: bool) -> list[Block]:
        return lay_out_report(self.machine, self.devices, self.notes, in_full)


def make_report(children: Children, device: Names, op: Names, dtype: Names, bench: bool) -> Report:
    dtypes = choose_dtypes(dtype)  # A misspelt dtype need not wait for a child, whereas a plugin may define any op.
    if isinstance(device, Iterator):
        device = list(device)  # It is read twice.
    with children.reused() as children:
        with ThreadPoolExecutor() as beside:  # The survey leaves a core idle.
            tuned = beside.submit(time_tuned_product, children) if asks_for_cpu(device) else None
            machine, catalogue = survey_machine(children)
        if not (cases := choose_cases(catalogue, op, dtypes, for_report=True)):
            ops = dict.fromkeys(op for op, _ in choose_cases(catalogue, op, None))
            raise SettingError(f"{', '.join(ops)} is never called in {', '.join(dtypes)}")
        children = children.with_devices(machine.choose_devices(device))
        speeds = {"cpu": compare_products(children, tuned.result())} if tuned else {}
        devices = [_report_on(children, name, cases, bench, speeds.get(name)) for name in children.devices]
    return Report(machine, tuple(devices))


def _report_on(children: Children, device: str, cases: Cases, bench: bool, speed: ProductSpeed | None) -> DeviceReport:
    """The advice comes last, because its variables need new children."""
    kernels = list_kernels(children, device)
    cells = _measure(children, device, cases)
    timings = _time(children, device, cells) if bench else ()
    primitives = audit_primitives(children, device)
    advice = find_advice(children, device, cells, primitives, functools.partial(_measure_again, device, cases))
    return DeviceReport(device, cells, primitives, advice, timings, untried_kernels(kernels, primitives), speed)


def _measure(children: Children, device: str, cases: Cases) -> tuple[Cell, ...]:
    results = run_groups(children, f"{device}: ops", [Group(device, names) for names in cases.values()], None)
    return tuple(
        _cell(op, dtype, phase, [trial for trial in trials if trial.phase == phase])
        for (op, dtype), trials in zip(cases, results, strict=True)
        for phase in (FORWARD, BACKWARD)
    )


def _measure_again(device: str, cases: Cases, children: Children, cells: Sequence[Cell]) -> list[Cell]:
    again = _measure(children, device, {(cell.op, cell.dtype): cases[cell.op, cell.dtype] for cell in cells})
    by_key = {(cell.op, cell.dtype, cell.phase): cell for cell in again}
    return [by_key[cell.op, cell.dtype, cell.phase] for cell in cells]


def _cell(op: str, dtype: str, phase: str, trials: Sequence[Trial]) -> Cell:
    if not trials:
        return Cell(op, dtype, phase, UNTESTED)
    calls: collections.Counter[str] = sum((collections.Counter(trial.calls) for trial in trials), collections.Counter())
    losses: dict[object, Loss] = {}
    for loss in (loss for trial in trials for loss in trial.losses):
        # A failure's text has the values that it saw, so one stands for all.
        losses.setdefault((loss.backend, loss.kind == "failed" or loss.reason), loss)
    cell = functools.partial(Cell, op, dtype, phase, calls=dict(calls.most_common()), losses=tuple(losses.values()))
    if failed := [trial for trial in trials if trial.has_failed]:
        worst = max(failed, key=lambda trial: trial.status in FATAL)
        return cell(worst.status, worst.backend, detail=f"{worst.detail} (case {worst.case})", faulty_op=worst.op)
    error = max(trial.error or 0.0 for trial in trials)
    return cell(OK, next((backend for backend, _ in calls.most_common()), None), error=error)


def _time(children: Children, device: str, cells: Sequence[Cell]) -> tuple[Timing, ...]:
    """It uses one child, so that nothing of ours competes with it. An op that failed is left out."""
    faulty = {cell.op for cell in cells if cell.status != OK and cell.dtype == FLOATS[0]}
    jobs = [
        Job("normdispatch.diagnostics.probes.speed:time_op", {"device": device, "op": op, "phase": phase})
        for op in dict.fromkeys(cell.op for cell in cells if cell.op not in faulty)
        for phase in (FORWARD, "training")
    ]
    outcomes = children.run(f"{device}: speed", jobs, most_children=1)
    return tuple(Timing(**it.value | {"shape": tuple(it.value["shape"])}) for it in outcomes if not it.failure)
