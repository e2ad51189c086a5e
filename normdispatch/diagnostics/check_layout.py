"""Lays out a check: each op and dtype, each kernel, each failure with its reproduction, and the verdict."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from normdispatch.diagnostics import machine_layout
from normdispatch.diagnostics.document import (
    BAD,
    GOOD,
    NOTABLE,
    PLAIN,
    QUIET,
    Block,
    Code,
    Heading,
    Paragraph,
    Span,
    Table,
    format_error,
    section,
)
from normdispatch.diagnostics.findings import FAILED, NOT_RUN, PASSED, Failure, Row, Verdict

if TYPE_CHECKING:
    from normdispatch.diagnostics.check import Check

_MOST_REPRODUCED, _MOST_LISTED = 3, 20
_STYLES = {PASSED: GOOD, FAILED: BAD, NOT_RUN: NOTABLE}


def lay_out_check(check: Check, in_full: bool) -> list[Block]:
    blocks = machine_layout.versions(check.machine)
    devices = list(dict.fromkeys(row.device for row in check.rows))
    if in_full:
        blocks += [*machine_layout.backends(check.machine, devices), *machine_layout.plugins(check.machine)]
    for device in devices:
        rows = [row for row in check.rows if row.device == device]
        blocks += [Heading(f"{check.backend} on {device}", 1), *_table(rows), *_refusals(rows)]
        blocks += _kernels(check.backend, [verdict for verdict in check.kernels if verdict.device == device])
    blocks += _failures(check.failures)
    blocks += [Heading("Result", 1), *(Paragraph(note, NOTABLE) for note in check.notes)]
    if check.passed:
        return [*blocks, Paragraph(f"PASSED: {check.backend} got all of {_cases(check.cases_run)} right.", GOOD)]
    failed = sum(row.failed for row in check.rows)
    if failed:
        cause = f"{check.backend} failed {failed} of {_cases(check.cases_run)}"
    else:
        cause = f"a kernel of {check.backend} was skipped" if check.cases_run else f"no case ran on {check.backend}"
    return [*blocks, Paragraph(f"FAILED: {cause}.", BAD)]


def _cases(count: int) -> str:
    return "1 case" if count == 1 else f"{count} cases"


def _table(rows: Sequence[Row]) -> Iterator[Block]:
    lines = [
        [
            Span(f"{row.op} {row.dtype}"),
            Span(str(row.passed), GOOD),
            Span(str(row.failed), BAD if row.failed else QUIET),
            Span(str(sum(row.refusals.values())), PLAIN if row.refusals else QUIET),
            Span(format_error(row.forward_error)),
            Span(format_error(row.backward_error)),
        ]
        for row in rows
        if row.passed or row.failed
    ]
    if lines:
        yield Table(["", "passed", "failed", "refused", "forward error", "backward error"], lines)
    if not_run := sum(row.not_run for row in rows):
        yield Paragraph(f"{_cases(not_run)} did not run, after a crash or a hang in the same op and dtype.", NOTABLE)


def _kernels(backend: str, verdicts: Sequence[Verdict]) -> list[Block]:
    rows = []
    for it in verdicts:
        label = f"{it.op} ({it.name})" if it.name and it.name != it.op else it.op
        label += f" of {it.backend}" if it.backend != backend else ""
        count = f"{it.failed} of {_cases(it.passed + it.failed)}" if it.failed else _cases(it.passed)
        outcome = it.detail or f"{count} in {', '.join(it.dtypes)}"
        rows.append((Span(it.status, _STYLES[it.status]), f"{label}: {outcome}"))
    return section("Kernels", 2, rows)


def _refusals(rows: Sequence[Row]) -> list[Block]:
    counts: collections.Counter[str] = sum((collections.Counter(row.refusals) for row in rows), collections.Counter())
    commonest = counts.most_common(_MOST_LISTED // 2)
    return section("Cases refused", 2, [(Span(str(count), QUIET), reason) for reason, count in commonest])


def _failures(failures: Sequence[Failure]) -> Iterator[Block]:
    """One fault fails many cases, so reproductions go to the first failure of each op and kind."""
    kinds = {(it.case.partition("/")[0], it.phase, it.status): it for it in reversed(failures)}
    shown = [failure for failure in failures if failure in kinds.values()][:_MOST_REPRODUCED]
    for failure in shown:
        yield Heading(f"{failure.status.upper()}: {failure.case}, {failure.phase}, on {failure.device}", 1)
        yield Paragraph(_detail(failure), BAD)
        yield Code(failure.reproduction)
    others = [failure for failure in failures if failure not in shown]
    rows = [(Span(it.status.upper(), BAD), f"{it.case}, {it.phase}: {_detail(it)}") for it in others[:_MOST_LISTED]]
    yield from section(f"{len(others)} more", 1, rows)
    if len(others) > _MOST_LISTED:
        yield Paragraph("--json lists them all.", QUIET)


def _detail(failure: Failure) -> str:
    is_a_step = failure.op is not None and failure.op.partition(".")[0] == failure.case.partition("/")[0] != failure.op
    return f"in {failure.op}: {failure.detail}" if is_a_step else failure.detail
