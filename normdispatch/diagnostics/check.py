"""The conformance check: every case that one backend declares, with fallback off."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from dataclasses import dataclass

from normdispatch.diagnostics.check_layout import lay_out_check
from normdispatch.diagnostics.children import Children
from normdispatch.diagnostics.document import Block, Printable
from normdispatch.diagnostics.findings import OK, Failure, Row
from normdispatch.diagnostics.machine import Backend, Machine, Names, choose_dtypes, choose_ops, survey_machine
from normdispatch.diagnostics.trials import REFUSED, Group, Trial, run_groups
from normdispatch.dispatch.contract import ANY_DEVICE, family
from normdispatch.dispatch.dtypes import FLOATS
from normdispatch.dispatch.errors import SettingError
from normdispatch.dispatch.health import BACKWARD, FORWARD
from normdispatch.ops.suites import CASES, SUITES

_BUILT_IN = [
    Backend(name, tuple((ANY_DEVICE, suite.kernel_op, dtype) for suite in SUITES.values() for dtype in FLOATS), "", ())
    for name in ("composed", "host")
]


@dataclass(frozen=True, repr=False)
class Check(Printable):
    backend: str
    passed: bool
    cases_run: int
    rows: tuple[Row, ...]
    failures: tuple[Failure, ...]
    notes: tuple[str, ...]
    machine: Machine

    def blocks(self, in_full: bool) -> list[Block]:
        return lay_out_check(self, in_full)


def make_check(children: Children, backend: str, device: Names, op: Names, dtype: Names) -> Check:
    ops, dtypes = choose_ops(op), choose_dtypes(dtype)
    machine = survey_machine(children)
    backend = backend.strip().lower()
    groups = plan_check(machine, backend, machine.choose_devices(device), ops, dtypes)
    results = run_groups(children, f"Checking {backend}", groups, backend)
    return conclude(machine, backend, groups, results, children.imports)


def plan_check(
    machine: Machine, backend: str, devices: Sequence[str], ops: Sequence[str], dtypes: Sequence[str]
) -> list[Group]:
    declared = _declarations(machine, backend)
    groups = [
        Group(device, [name for name, case in CASES.items() if (case.op, case.dtype) == (op, dtype)])
        for device in devices
        for op in ops
        for dtype in dtypes
        if any(it.declares(device, SUITES[op].kernel_op, dtype) for it in declared)
    ]
    return [group for group in groups if group.cases]


def _declarations(machine: Machine, backend: str) -> list[Backend]:
    broken = [
        Backend(plugin.name, (), "", (f"its plugin was skipped: {plugin.problem}",))
        for plugin in machine.plugins
        if plugin.problem
    ]
    known = [*machine.backends, *broken, *_BUILT_IN]
    if declared := [it for it in known if backend in (it.name, family(it.name))]:
        return declared
    raise SettingError(f"backend: {backend!r} is not one of {', '.join(dict.fromkeys(it.name for it in known))}")


def conclude(
    machine: Machine, backend: str, groups: Sequence[Group], results: Sequence[Sequence[Trial]], imports: Sequence[str]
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
    return Check(backend, passed, cases_run, rows, failures, tuple(notes), machine)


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
    case, not_run = CASES[group.cases[0]], len(group.cases) - len(ran) - len(refused)
    refusals = dict(collections.Counter(refused.values()).most_common())
    return Row(group.device, case.op, case.dtype, len(passed), len(failed), not_run, refusals, errors[0], errors[1])


def _code(backend: str, group: Group, trial: Trial, imports: Sequence[str]) -> str:
    case = CASES[trial.case]
    tensors = [
        f"{name}: {case.dtypes[name]} {list(array.shape)}{'' if name in case.trainable else ' frozen'}"
        for name, array in case.arrays().items()
    ]
    arguments = [*tensors, *(f"{name}={value!r}" for name, value in case.options.items())]
    lines = [
        f"# {case.op}({', '.join(arguments)})",
        f"from normdispatch.testing import check_case{', load_plugin' if imports else ''}",
        *(f"load_plugin({module!r})" for module in imports),
        f"check_case({backend!r}, {trial.case!r}, device={group.device!r})",
    ]
    return "\n".join(lines)
