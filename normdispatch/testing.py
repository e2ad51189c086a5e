"""The cases of `normdispatch check`, for a backend's own tests. They run in this process, so they see `register`."""

from __future__ import annotations

from normdispatch.diagnostics.check import conclude, plan_check
from normdispatch.diagnostics.machine import Machine, Names, choose_dtypes, choose_ops
from normdispatch.diagnostics.probes.cases import trials_of_backend
from normdispatch.diagnostics.probes.survey import places, survey
from normdispatch.diagnostics.trials import Group
from normdispatch.dispatch.registry import load_plugin
from normdispatch.ops.suites import CASES, case_name, find_case

__all__ = ["case_names", "check_backend", "check_case", "load_plugin"]


def case_names(op: Names = None, dtype: Names = None) -> list[str]:
    """Names such as "rms_norm/frozen_x-float32"."""
    ops, dtypes = choose_ops(op), choose_dtypes(dtype)
    return [name for name, case in CASES.items() if case.op in ops and case.dtype in dtypes]


def check_backend(backend: str, *, device: Names = None, op: Names = None, dtype: Names = None) -> int:
    """Run every case that the backend declares, with fallback off, and return how many it took.

    Raises AssertionError if one fails, or if none ran.
    """
    __tracebackhide__ = True
    machine, backend = survey(), _name(backend)
    return _run(
        machine,
        backend,
        plan_check(machine, backend, machine.choose_devices(device), choose_ops(op), choose_dtypes(dtype)),
    )


def check_case(backend: str, case: str, *, device: Names = None) -> None:
    """As `check_backend`, for one of `case_names()`. A case that the backend refuses fails."""
    __tracebackhide__ = True
    machine, backend, found = survey(), _name(backend), find_case(case)
    groups = plan_check(machine, backend, machine.choose_devices(device), [found.op], [found.dtype])
    _run(machine, backend, [Group(group.device, [case_name(found)]) for group in groups])


def _name(backend: str) -> str:
    if not isinstance(backend, str):
        raise TypeError(f"backend must be a name, not {type(backend).__name__}")
    return backend.strip().lower()


def _run(machine: Machine, backend: str, groups: list[Group]) -> int:
    __tracebackhide__ = True
    cards = places()
    results = [
        [trial for name in names for trial in trials_of_backend(backend, name, cards[device])]
        for device, names in groups
    ]
    check = conclude(machine, backend, groups, results, ())
    if not check.passed:
        raise AssertionError(check.to_text(width=1000))
    return check.cases_run
