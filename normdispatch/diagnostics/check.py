"""The conformance check in workers, and the steps of it that the report shares."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from normdispatch.diagnostics.workers import CHILD, Job, Outcome, StartError, Workers
from normdispatch.dispatch.contract import FORWARD
from normdispatch.testing.conformance import Group, conclude, plan_check
from normdispatch.testing.findings import RAISES, RUNNING, Check, Trial
from normdispatch.testing.machine import Machine, Names, choose_cases, choose_dtypes
from normdispatch.testing.suites import Catalogue


def make_check(workers: Workers, backend: str, device: Names, op: Names, dtype: Names) -> Check:
    choose_dtypes(dtype)  # A misspelt dtype need not wait for a child, whereas a plugin may define any op.
    backend = backend.strip().lower()
    machine, catalogue = survey_machine(workers)
    groups = plan_check(machine, catalogue, backend, device, choose_cases(catalogue, op, dtype))
    workers = replace(workers, devices=list(dict.fromkeys(group.device for group in groups)))
    results = run_groups(workers, f"Checking {backend}", groups, backend)
    return conclude(machine, catalogue, backend, groups, results, workers.imports)


def survey_machine(workers: Workers) -> tuple[Machine, Catalogue]:
    (outcome,) = workers.run("Starting Paddle", [Job(f"{CHILD}.jobs:survey_machine")])
    if outcome.failure:
        raise StartError(f"could not list the devices and plugins: {outcome.detail}")
    machine, catalogue = outcome.value
    return machine, catalogue


def run_groups(workers: Workers, title: str, groups: Sequence[Group], backend: str | None) -> list[list[Trial]]:
    """With a backend, it alone is tested. Without, each call goes where a user's would."""
    outcomes = workers.run(title, [Job(f"{CHILD}.jobs:run_cases", [*group, backend]) for group in groups])
    return list(map(_trials, groups, outcomes))


def _trials(group: Group, outcome: Outcome) -> list[Trial]:
    trials = [it for it in outcome.notes if it.status != RUNNING]
    if outcome.failure:
        running = [Trial(group.cases[0], FORWARD, RUNNING), *(it for it in outcome.notes if it.status == RUNNING)]
        detail = outcome.detail if outcome.failure == RAISES else f"the process {outcome.detail}"
        trials.append(replace(running[-1], status=outcome.failure, detail=detail))
    return trials
