"""Every op's cases, for the tests, `check` and `report`. Listing the built-in ones needs no Paddle."""

from __future__ import annotations

import difflib
import importlib
from pathlib import Path
from typing import NamedTuple

import normdispatch.ops
from normdispatch.dispatch.op import OPS
from normdispatch.ops.case import AnyCase, Suite

# Reports list these folders first, and any other after them.
_FIRST = "rms_norm", "masks", "matmul", "masked_mean", "batch_norm"
_FOLDERS = sorted(path.parent.name for path in Path(normdispatch.ops.__file__).parent.glob("*/cases.py"))

SUITES: dict[str, Suite] = {
    name: suite
    for folder in dict.fromkeys([*_FIRST, *_FOLDERS])
    for name, suite in importlib.import_module(f"normdispatch.ops.{folder}.cases").SUITES.items()
}


def case_name(case: AnyCase) -> str:
    return f"{case.op}/{case.name}-{case.dtype}"


def op_and_dtype(name: str) -> tuple[str, str]:
    """They are read from a case's name, since a parent process has only the names of a plugin's cases."""
    return name.partition("/")[0], name.rpartition("-")[2]


CASES = {case_name(case): case for suite in SUITES.values() for case in suite.cases}


def all_suites() -> dict[str, Suite]:
    """The built-in ones, and those of the ops that this process has defined with examples."""
    return SUITES | {name: op.examples() for name, op in OPS.items() if op.examples}


def find_case(name: str) -> AnyCase:
    key = str(name).strip().lower()
    cases = CASES if key in CASES else {case_name(case): case for it in all_suites().values() for case in it.cases}
    if key not in cases:
        nearest = difflib.get_close_matches(key, cases, 3, 0)
        raise ValueError(f"there is no case {name!r}; the nearest are {', '.join(nearest)}")
    return cases[key]


class Listing(NamedTuple):
    """A suite by the names of its cases, which a child process can send to its parent."""

    kernel_op: str
    cases: list[str]
    in_report: list[str]


Catalogue = dict[str, Listing]


def catalogue() -> Catalogue:
    return {
        name: Listing(
            suite.kernel_op,
            [case_name(case) for case in suite.cases],
            [case_name(case) for wanted in suite.in_report for case in suite.cases if case.name == wanted],
        )
        for name, suite in all_suites().items()
    }
