"""The capability report: what each device can really do."""

from __future__ import annotations

import collections
import functools
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from normdispatch.diagnostics.advice import Adviser
from normdispatch.diagnostics.audit import ROW_OF, audit_primitives, list_kernels, untried_kernels, wrong_signatures
from normdispatch.diagnostics.check import run_groups, survey_machine
from normdispatch.diagnostics.doctor import Examination
from normdispatch.diagnostics.findings import (
    MISSING,
    UNTESTED,
    Cell,
    DeviceReport,
    ProductSpeed,
    ReportFindings,
    Timing,
)
from normdispatch.diagnostics.mkl import compare_products, time_tuned_product
from normdispatch.diagnostics.primitive_table import VARIANTS
from normdispatch.diagnostics.reproducers import folder_to_save_in
from normdispatch.diagnostics.script import Script
from normdispatch.diagnostics.workers import CHILD, Job, Workers
from normdispatch.dispatch.contract import BACKWARD, FORWARD
from normdispatch.dtypes import FLOATS
from normdispatch.errors import SettingError
from normdispatch.sandbox.sandbox import open_sandbox
from normdispatch.testing.conformance import Group
from normdispatch.testing.findings import FATAL, OK, Loss, Trial
from normdispatch.testing.machine import Cases, Names, asks_for_cpu, choose_cases, choose_dtypes


def make_report(
    workers: Workers, device: Names, op: Names, dtype: Names, bench: bool, save: str | os.PathLike[str] | None = None
) -> ReportFindings:
    folder = folder_to_save_in(save)
    dtypes = choose_dtypes(dtype)  # A misspelt dtype need not wait for a child, whereas a plugin may define any op.
    if isinstance(device, Iterator):
        device = list(device)  # It is read twice.
    with ThreadPoolExecutor() as beside:  # The survey leaves a core idle.
        tuned = beside.submit(time_tuned_product, workers) if asks_for_cpu(device) else None
        machine, catalogue = survey_machine(workers)
    if not (cases := choose_cases(catalogue, op, dtypes, for_report=True)):
        ops = dict.fromkeys(op for op, _ in choose_cases(catalogue, op, None))
        raise SettingError(f"{', '.join(ops)} is never called in {', '.join(dtypes)}")
    workers = replace(workers, devices=machine.choose_devices(device))
    speeds = {"cpu": compare_products(workers, tuned.result())} if tuned else {}
    devices = [_report_on(workers, name, cases, bench, speeds.get(name)) for name in workers.devices]
    if folder:
        workers.__exit__()  # A card in exclusive mode admits one process.
        devices = [replace(it, reproducers=_reproducers(it, folder, workers.time_limit)) for it in devices]
    return ReportFindings(machine, tuple(devices))


def _report_on(workers: Workers, device: str, cases: Cases, bench: bool, speed: ProductSpeed | None) -> DeviceReport:
    """The advice comes last, because its variables need new workers."""
    kernels = list_kernels(workers, device)
    cells = _measure(workers, device, cases)
    timings = _time(workers, device, cells) if bench else ()
    primitives = audit_primitives(workers, device)
    variants = audit_primitives(workers, device, {ROW_OF[it.name].op for it in primitives if it.is_faulty}, VARIANTS)
    signatures = wrong_signatures(workers, device)
    advice = Adviser(workers, device, kernels, functools.partial(_measure_again, device, cases)).advise(
        cells, primitives
    )
    return DeviceReport(
        device, cells, primitives, advice, timings, untried_kernels(kernels, primitives), speed, variants, signatures
    )


def _reproducers(report: DeviceReport, folder: Path, time_limit: float) -> tuple[str, ...]:
    """The doctor watches the faulty primitives, and so finds the calls of their kernels."""
    faulty = [it.name for it in (*report.primitives, *report.variants) if it.is_faulty and it.status != MISSING]
    if not faulty:
        return ()
    with open_sandbox() as sandbox:
        script = Script(sandbox, ["-m", f"{CHILD}.primitives", *faulty], len(faulty), time_limit, lambda *run: None)
        found = Examination(script, report.device, folder, lambda fault: None).diagnose()
    return tuple(it.reproducer for it in found.faults if it.reproducer)


def _measure(workers: Workers, device: str, cases: Cases) -> tuple[Cell, ...]:
    results = run_groups(workers, f"{device}: ops", [Group(device, names) for names in cases.values()], None)
    return tuple(
        _cell(op, dtype, phase, [trial for trial in trials if trial.phase == phase])
        for (op, dtype), trials in zip(cases, results, strict=True)
        for phase in (FORWARD, BACKWARD)
    )


def _measure_again(device: str, cases: Cases, workers: Workers, cells: Sequence[Cell]) -> list[Cell]:
    again = _measure(workers, device, {(cell.op, cell.dtype): cases[cell.op, cell.dtype] for cell in cells})
    return [cell for cell in again if cell.name in {it.name for it in cells}]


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


def _time(workers: Workers, device: str, cells: Sequence[Cell]) -> tuple[Timing, ...]:
    """It uses one child, so that nothing of ours competes with it. An op that failed is left out."""
    faulty = {cell.op for cell in cells if cell.status != OK and cell.dtype == FLOATS[0]}
    jobs = [
        Job(f"{CHILD}.speed:time_op", [device, op, phase])
        for op in dict.fromkeys(cell.op for cell in cells if cell.op not in faulty)
        for phase in (FORWARD, "training")
    ]
    return tuple(it.value for it in workers.run(f"{device}: speed", jobs, alone=True) if not it.failure)
