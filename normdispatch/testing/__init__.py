"""The cases of `normdispatch check`, for a backend's own tests. They run in this process, so they see `register`.

The functions import what they need when they are called, because the command line uses this package without Paddle.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from normdispatch.dispatch.registry import load_plugin

if TYPE_CHECKING:
    from normdispatch.diagnostics.machine import Names

__all__ = ["case_names", "check_backend", "check_case", "load_plugin"]


def case_names(op: Names = None, dtype: Names = None) -> list[str]:
    """Names such as "rms_norm/frozen_x-float32"."""
    from normdispatch.diagnostics.machine import choose_cases
    from normdispatch.diagnostics.probes.survey import loaded_catalogue

    return [name for names in choose_cases(loaded_catalogue(), op, dtype).values() for name in names]


def check_backend(backend: str, *, device: Names = None, op: Names = None, dtype: Names = None) -> int:
    """Run every case that the backend declares, with fallback off, and return how many it took.

    Raises AssertionError if one fails, or if none ran.
    """
    from normdispatch.diagnostics.probes.cases import check_in_process

    __tracebackhide__ = True
    return check_in_process(backend, device, op, dtype)


def check_case(backend: str, case: str, *, device: Names = None) -> None:
    """As `check_backend`, for one of `case_names()`. A case that the backend refuses fails."""
    from normdispatch.diagnostics.probes.cases import check_in_process

    __tracebackhide__ = True
    check_in_process(backend, device, only_case=case)
