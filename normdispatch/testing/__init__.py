"""The cases of `normdispatch check`, for a backend's own tests. They run in this process, so they see `register`.

What needs Paddle is imported when a function is called, because the command line uses this package without it.
"""

from __future__ import annotations

from normdispatch.dispatch.registry import load_plugin
from normdispatch.testing.conformance import conclude, plan_check
from normdispatch.testing.findings import Check, commonest_refusals
from normdispatch.testing.machine import Names, choose_cases
from normdispatch.testing.suites import case_name, find_case

__all__ = ["case_names", "check_backend", "check_case", "load_plugin"]

_MOST_FAILURES = 20


def case_names(op: Names = None, dtype: Names = None) -> list[str]:
    """Names such as "rms_norm/frozen_x-float32"."""
    from normdispatch.testing.survey import loaded_catalogue

    return [name for names in choose_cases(loaded_catalogue(), op, dtype).values() for name in names]


def check_backend(backend: str, *, device: Names = None, op: Names = None, dtype: Names = None) -> int:
    """Run every case that the backend declares, with fallback off, and return how many it took.

    Raises AssertionError if one fails, or if none ran.
    """
    __tracebackhide__ = True
    return _check(backend, device, op, dtype)


def check_case(backend: str, case: str, *, device: Names = None) -> None:
    """As `check_backend`, for one of `case_names()`. A case that the backend refuses fails."""
    __tracebackhide__ = True
    _check(backend, device, only_case=case)


def _check(backend: str, device: Names, op: Names = None, dtype: Names = None, only_case: str | None = None) -> int:
    from normdispatch.testing.survey import loaded_catalogue, places, survey
    from normdispatch.testing.trials import trials_of

    __tracebackhide__ = True
    if not isinstance(backend, str):
        raise TypeError(f"backend must be a name, not {type(backend).__name__}")
    machine, catalogue, backend = survey(), loaded_catalogue(), backend.strip().lower()
    case = None if only_case is None else find_case(only_case)
    cases = {(case.op, case.dtype): [case_name(case)]} if case else choose_cases(catalogue, op, dtype)
    groups, place_of = plan_check(machine, catalogue, backend, device, cases), places()
    results = [[it for name in names for it in trials_of(name, place_of[on], backend)] for on, names in groups]
    check = conclude(machine, catalogue, backend, groups, results, ())
    if not check.passed:
        raise AssertionError(_message(check))
    return check.cases_run


def _message(check: Check) -> str:
    lines = [check.conclusion, *check.notes]
    lines += [f"  {count} refused: {reason}" for reason, count in commonest_refusals(check.rows)]
    lines += [f"  {it.status} {it.sentence(check.backend)}" for it in check.kernels]
    lines += [f"{it.title}\n{it.cause}" for it in check.failures[:_MOST_FAILURES]]
    return "\n".join([*lines, *(it.reproduction for it in check.failures[:1])])
