"""Lays out a check: each op and dtype, each kernel, each failure with its reproduction, and the verdict."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from normdispatch.diagnostics.render import document as doc
from normdispatch.diagnostics.render import machine
from normdispatch.diagnostics.render.document import BAD, GOOD, NOTABLE, QUIET, Block, Heading, Paragraph, Span
from normdispatch.testing.findings import FAILED, NOT_RUN, PASSED, Check, Failure, Row, commonest_refusals, count_cases

_MOST_REPRODUCED, _MOST_LISTED = 3, 20
_STYLES = {PASSED: GOOD, FAILED: BAD, NOT_RUN: NOTABLE}


def lay_out(check: Check, in_full: bool) -> list[Block]:
    blocks = machine.versions(check.machine)
    devices = list(dict.fromkeys(row.device for row in check.rows))
    if in_full:
        blocks += [*machine.backends(check.machine, devices), *machine.plugins(check.machine)]
    for device in devices:
        rows = [row for row in check.rows if row.device == device]
        refusals = [(Span(str(count), QUIET), reason) for reason, count in commonest_refusals(rows)]
        verdicts = [it for it in check.kernels if it.device == device]
        kernels = [(Span(it.status, _STYLES[it.status]), it.sentence(check.backend)) for it in verdicts]
        blocks += [Heading(f"{check.backend} on {device}", 1), *_table(rows)]
        blocks += [*doc.section("Cases refused", 2, refusals), *doc.section("Kernels", 2, kernels)]
    blocks += [*_failures(check.failures), Heading("Result", 1), *(Paragraph(note, NOTABLE) for note in check.notes)]
    return [*blocks, Paragraph(check.conclusion, GOOD if check.passed else BAD)]


def _table(rows: Sequence[Row]) -> Iterator[Block]:
    lines = [
        [
            Span(f"{row.op} {row.dtype}"),
            Span(str(row.passed), GOOD),
            Span(str(row.failed), BAD if row.failed else QUIET),
            Span(str(sum(row.refusals.values())), doc.PLAIN if row.refusals else QUIET),
            Span(doc.format_error(row.forward_error)),
            Span(doc.format_error(row.backward_error)),
        ]
        for row in rows
        if row.passed or row.failed
    ]
    if lines:
        yield doc.Table(["", "passed", "failed", "refused", "forward error", "backward error"], lines)
    if not_run := sum(row.not_run for row in rows):
        yield Paragraph(
            f"{count_cases(not_run)} did not run, after a crash or a hang in the same op and dtype.", NOTABLE
        )


def _failures(failures: Sequence[Failure]) -> Iterator[Block]:
    """One fault fails many cases, so reproductions go to the first failure of each op and kind."""
    kinds = {(it.case.partition("/")[0], it.phase, it.status): it for it in reversed(failures)}
    shown = [failure for failure in failures if failure in kinds.values()][:_MOST_REPRODUCED]
    for failure in shown:
        yield Heading(failure.title, 1)
        yield Paragraph(failure.cause, BAD)
        yield doc.Code(failure.reproduction)
    others = [failure for failure in failures if failure not in shown]
    rows = [(Span(it.status.upper(), BAD), f"{it.case}, {it.phase}: {it.cause}") for it in others[:_MOST_LISTED]]
    yield from doc.section(f"{len(others)} more", 1, rows)
    if len(others) > _MOST_LISTED:
        yield Paragraph("--json lists them all.", QUIET)
