"""The conformance check: every case that one backend declares, with fallback off."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from normdispatch.dispatch.contract import ANY_DEVICE, BACKWARD, COMPOSED, FORWARD, HOST, family
from normdispatch.errors import SettingError, printable
from normdispatch.testing.findings import FAILED, NOT_RUN, OK, PASSED, REFUSED, Check, Failure, Row, Trial, Verdict
from normdispatch.testing.machine import (
    Backend,
    Cases,
    DeclaredKernel,
    Machine,
    Names,
    device_type,
)
from normdispatch.testing.suites import Catalogue, op_and_dtype


class Group(NamedTuple):
    """Cases that share a job. A crash ends it, since a new child for each case would take many minutes."""

    device: str
    cases: Sequence[str]


def plan_check(machine: Machine, catalogue: Catalogue, backend: str, device: Names, cases: Cases) -> list[Group]:
    devices, declared = machine.choose_devices(device), _declarations(machine, backend)
    return [
        Group(device, names)
        for device in devices
        for (op, dtype), names in cases.items()
        if backend in (COMPOSED, HOST) or any(it.declares(device, catalogue[op].kernel_op, dtype) for it in declared)
    ]


def _declarations(machine: Machine, backend: str) -> list[Backend]:
    broken = [
        Backend(plugin.name, (), "", (f"its plugin was skipped: {plugin.problem}",))
        for plugin in machine.plugins
        if plugin.problem
    ]
    known = [*machine.backends, *broken, Backend(COMPOSED, (), "", ()), Backend(HOST, (), "", ())]
    if declared := [it for it in known if backend in (it.name, family(it.name))]:
        return declared
    raise SettingError(f"backend: {backend!r} is not one of {', '.join(dict.fromkeys(it.name for it in known))}")


def conclude(
    machine: Machine,
    catalogue: Catalogue,
    backend: str,
    groups: Sequence[Group],
    results: Sequence[Sequence[Trial]],
    imports: Sequence[str],
) -> Check:
    pairs = list(zip(groups, results, strict=True))
    rows = tuple(_row(group, trials) for group, trials in pairs)
    failures = tuple(
        Failure(
            group.device,
            trial.case,
            trial.phase,
            trial.status,
            trial.op,
            trial.detail,
            _code(backend, group, trial, imports),
        )
        for group, trials in pairs
        for trial in trials
        if trial.has_failed
    )
    cases_run = sum(row.passed + row.failed for row in rows)
    declared = _declarations(machine, backend)
    notes = [f"{it.name}: {problem}" for it in declared for problem in it.problems]
    notes += [f"{it.name} says that it has run on {it.tested_on}." for it in declared if it.tested_on]
    if not groups and (offers := [offer for it in declared for offer in it.offers]):
        devices, ops, dtypes = (", ".join(sorted(set(column))) for column in zip(*offers, strict=True))
        notes.append(f"It offers {ops} in {dtypes} on {devices}. The devices here are {', '.join(machine.devices)}.")
    passed = bool(cases_run) and not failures and not any(it.skipped_kernels for it in declared)
    verdicts = tuple(_verdicts(declared, catalogue, pairs))
    return Check(backend, passed, cases_run, rows, failures, tuple(notes), machine, verdicts)


def _verdicts(
    backends: Sequence[Backend], catalogue: Catalogue, pairs: Sequence[tuple[Group, Sequence[Trial]]]
) -> Iterator[Verdict]:
    """There is one for each kernel that declares a device, an op and a dtype of the check."""
    for device in dict.fromkeys(group.device for group, _ in pairs):
        names = [op_and_dtype(group.cases[0]) for group, _ in pairs if group.device == device]
        asked = {(catalogue[op].kernel_op, dtype) for op, dtype in names}
        trials = [trial for group, found in pairs if group.device == device for trial in found]
        for backend, kernel in ((it.name, kernel) for it in backends for kernel in it.kernels):
            is_asked = any(op in (kernel.op, family(kernel.op)) and dtype in kernel.dtypes for op, dtype in asked)
            if is_asked and {device_type(device), ANY_DEVICE}.intersection(kernel.devices):
                yield _verdict(device, backend, kernel, trials)


def _verdict(device: str, backend: str, kernel: DeclaredKernel, trials: Sequence[Trial]) -> Verdict:
    failed = {trial.case for trial in trials if trial.has_failed and trial.kernel == kernel.key}
    passed = {trial.case for trial in trials if trial.status == OK and kernel.key in trial.served} - failed
    dtypes = tuple(sorted({op_and_dtype(case)[1] for case in passed | failed}))
    status = FAILED if failed else PASSED if passed else NOT_RUN
    reasons = collections.Counter(trial.declined[kernel.key] for trial in trials if kernel.key in trial.declined)
    detail = "" if dtypes else max(reasons, key=reasons.__getitem__, default="no case reached it")
    return Verdict(device, backend, kernel.op, kernel.name, status, dtypes, len(passed), len(failed), detail)


def _row(group: Group, trials: Sequence[Trial]) -> Row:
    failed = {trial.case for trial in trials if trial.has_failed}
    passed = {trial.case for trial in trials if trial.status == OK} - failed
    ran = passed | failed
    refused = {
        trial.case: trial.detail for trial in reversed(trials) if trial.status == REFUSED and trial.case not in ran
    }
    errors = [
        max((trial.error or 0.0 for trial in trials if (trial.phase, trial.status) == (phase, OK)), default=None)
        for phase in (FORWARD, BACKWARD)
    ]
    (op, dtype), not_run = op_and_dtype(group.cases[0]), len(group.cases) - len(ran) - len(refused)
    refusals = dict(collections.Counter(refused.values()).most_common())
    return Row(group.device, op, dtype, len(passed), len(failed), not_run, refusals, errors[0], errors[1])


def _code(backend: str, group: Group, trial: Trial, imports: Sequence[str]) -> str:
    lines = [
        f"# {printable(trial.call or trial.case)}",
        f"from normdispatch.testing import check_case{', load_plugin' if imports else ''}",
        *(f"load_plugin({module!r})" for module in imports),
        f"check_case({backend!r}, {trial.case!r}, device={group.device!r})",
    ]
    return "\n".join(lines)
