"""Lays out the report: a table for each device, then what went wrong, then the advice."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence

from normdispatch.diagnostics import findings
from normdispatch.diagnostics.findings import UNTESTED, Advice, Cell, DeviceReport, Primitive, ProductSpeed, Timing
from normdispatch.diagnostics.render import document as doc
from normdispatch.diagnostics.render import machine
from normdispatch.diagnostics.render.document import BAD, GOOD, NOTABLE, QUIET, Block, Heading, Paragraph, Span
from normdispatch.errors import printable
from normdispatch.testing.findings import NO_KERNEL

_PHASES = {"forward": "fwd", "backward": "bwd"}
_MOST_NAMES = 6


def lay_out(report: findings.ReportFindings, in_full: bool) -> list[Block]:
    blocks = machine.versions(report.machine) + machine.backends(report.machine, [it.device for it in report.devices])
    blocks += [Paragraph(note, NOTABLE) for note in report.notes]
    blocks += machine.plugins(report.machine) if in_full else []
    for it in report.devices:
        blocks += [Heading(f"Device {it.device}", 1), *_table(it.cells), *_failures(it.cells)]
        blocks += [
            *_losses(it.cells, in_full),
            *_primitives(it.primitives, in_full),
            *_variants(it, in_full),
            *_untried(it),
            *_timings(it.timings),
        ]
    for it in report.devices:
        blocks += _product_speed(it.product_speed, in_full)
        blocks += lay_out_advice(f"Advice for {it.device}", it.advice, in_full)
    return blocks


def _table(cells: Sequence[Cell]) -> Iterator[Block]:
    if not cells:
        return
    dtypes = _distinct(cell.dtype for cell in cells)
    by_key = {(cell.op, cell.phase, cell.dtype): cell for cell in cells}
    rows = [
        [Span(f"{op} {_PHASES[phase]}"), *(_cell(by_key.get((op, phase, dtype))) for dtype in dtypes)]
        for op, phase in dict.fromkeys((cell.op, cell.phase) for cell in cells)
    ]
    yield doc.Table(["", *dtypes], rows)
    shared = ". +: others took some calls" if any(len(cell.calls) > 1 for cell in cells) else ""
    yield Paragraph(f"The backend, and its largest relative error{shared}.", QUIET)


def _cell(cell: Cell | None) -> Span:
    if cell is None:
        return Span("-", QUIET)
    if cell.status == UNTESTED:
        return Span(UNTESTED, QUIET)
    if cell.is_faulty:
        return _fault_label(cell)
    is_fallback = "host" in cell.calls or any(loss.kind == "failed" for loss in cell.losses)
    name = str(cell.backend)
    short = name.replace("composed", "comp") if "." in name else name  # Four columns must fit in 80 characters.
    text = f"{short}{'+' if len(cell.calls) > 1 else ''} {doc.format_error(cell.error)}"
    return Span(text, NOTABLE if is_fallback else GOOD)


def _failures(cells: Sequence[Cell]) -> list[Block]:
    groups: dict[tuple[str, str, str | None], list[Cell]] = {}
    for cell in cells:
        if cell.is_faulty:
            groups.setdefault((cell.op, cell.status, cell.backend), []).append(cell)
    rows = [(_fault_label(group[0]), f"{_scope(group, cells)}: {group[0].detail}") for group in groups.values()]
    return doc.section("Failures", 2, rows)


def _fault_label(cell: Cell) -> Span:
    return Span(f"{cell.status.upper()} {cell.backend or ''}".strip(), BAD)


def _losses(cells: Sequence[Cell], in_full: bool) -> list[Block]:
    """Give one line for each reason. The Backends section has said why one is off or meant for another device."""
    groups: dict[tuple[str, str, str], tuple[str, list[Cell]]] = {}
    missing: dict[str, dict[str, None]] = {}
    for cell in cells:
        for loss in cell.losses:
            if loss.kind == "no kernel":
                missing.setdefault(loss.backend, {})[loss.reason] = None
            elif in_full or loss.kind != "absent":
                key = loss.kind, loss.backend, cell.op if loss.kind == "failed" else loss.reason
                groups.setdefault(key, (loss.reason, []))[1].append(cell)
    rows, outranked = [], []
    for (kind, backend, _), (reason, group) in sorted(groups.items(), key=lambda it: (it[0][0] != "failed", it[0][1])):
        if kind == "failed":
            rows.append((Span(backend, NOTABLE), f"failed in {_scope(group, cells)}: {reason}"))
        elif kind == "outranked" and not in_full:
            outranked.append(backend)
        else:
            rows.append((Span(backend), f"{reason} ({_scope(group, cells)})"))
    for backend, reasons in missing.items():
        rows.append((Span(backend), NO_KERNEL + ", ".join(reason.removeprefix(NO_KERNEL) for reason in reasons)))
    if outranked:
        rows.append((Span("outranked", QUIET), ", ".join(_distinct(outranked))))
    return doc.section("Why the others lost", 2, rows)


def _scope(group: Sequence[Cell], cells: Sequence[Cell]) -> str:
    """Describe a group of cells, as in "rms_norm float16 backward". A list of all dtypes or phases is omitted."""
    tested = [cell for cell in cells if cell.status != UNTESTED]
    ops = _distinct(cell.op for cell in group)
    parts = ["every op" if len(ops) == len({cell.op for cell in tested}) > 1 else ", ".join(ops)]
    for field in ("dtype", "phase"):
        values = _distinct(getattr(cell, field) for cell in group)
        if len(values) < len({getattr(cell, field) for cell in cells if cell.op in ops}):
            parts.append("/".join(values))
    return " ".join(parts)


def _distinct(values: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(values))


def _primitives(primitives: Sequence[Primitive], in_full: bool) -> list[Block]:
    rows = [(Span(it.status.upper(), BAD), f"{it.name} {it.detail}") for it in primitives if it.is_faulty]
    for status, style in ((findings.CPU_FALLBACK, NOTABLE), (findings.NATIVE, GOOD)):
        if names := [it.name for it in primitives if it.status == status]:
            is_all = len(names) == len(primitives) and not in_full
            text = f"all {len(names)}" if is_all else f"{len(names)} of {len(primitives)}: {_names(names, in_full)}"
            rows.append((Span(status, style), text))
    return doc.section("Paddle's own ops", 2, rows)


def _variants(report: DeviceReport, in_full: bool) -> Iterator[Block]:
    rows = []
    for variant in _distinct(it.name.rpartition(", ")[2] for it in report.variants):
        tried = [it for it in report.variants if it.name.endswith(f", {variant}")]
        missing = [it.name.rpartition(", ")[0] for it in tried if it.status == findings.MISSING]
        text = f"{sum(not it.is_faulty for it in tried)} of {len(tried)} are right"
        rows.append((Span(variant), text + (f". No kernel: {_names(missing, in_full)}" if missing else "")))
    faults = (it for it in report.variants if it.is_faulty and it.status != findings.MISSING)
    rows += [(Span(it.status.upper(), BAD), f"{it.name}: {it.detail}") for it in faults]
    yield from doc.section("The same in half types, and on 0-d and empty tensors", 2, rows)
    if report.wrong_signatures:
        yield Paragraph(
            f"These take other arguments than this Paddle gives: {_names(report.wrong_signatures, in_full)}.", BAD
        )
    if report.wrong_signatures or any(it.is_faulty for it in report.variants):
        yield Paragraph(
            "normdispatch run SCRIPT supplies the missing kernels, and replaces faulty ones if the CPU's are sound."
        )
    if report.reproducers:
        yield Paragraph(f"These scripts show the faults: {', '.join(map(printable, report.reproducers))}")


def _untried(report: DeviceReport) -> Iterator[Block]:
    text = f"This report did not try {len(report.untried_kernels):,} of the device's kernels."
    if report.device != "cpu":
        text += " To test those that your script runs, at its own shapes: normdispatch doctor SCRIPT"
    if report.primitives:
        yield Paragraph(text, QUIET)


def _timings(timings: Sequence[Timing]) -> Iterator[Block]:
    if not timings:
        return
    yield Heading("Speed in float32", 2)
    rows = []
    for it in timings:
        composed = it.composed_microseconds
        beside = ["-", "-"] if composed is None else [f"{composed:,.0f}", f"{composed / it.microseconds:.1f}x"]
        texts = [f"{it.op} {_PHASES.get(it.phase, 'train')}", "x".join(map(str, it.shape)), it.backend]
        rows.append([Span(text) for text in (*texts, f"{it.microseconds:,.0f}", *beside)])
    yield doc.Table(["", "shape", "backend", "time, us", "composed", "speed-up"], rows)


def lay_out_advice(title: str, advice: Advice | None, in_full: bool) -> Iterator[Block]:
    if advice is None:
        return
    yield Heading(title, 1)
    if advice.command:
        yield Paragraph("The script worked under our guard, which moves only the failing calls. For that:")
        yield doc.Code(advice.command)
    elif advice.uncured:
        yield Paragraph(f"No setting cured {_names(advice.uncured, in_full)}.", BAD)
    yield from (Paragraph(caveat, NOTABLE) for caveat in advice.caveats)
    if advice.variables:
        where = "Without normdispatch" if advice.command else "In a new process"
        yield Paragraph(f"{where}, this cured {_names(advice.cured, in_full)}:")
        yield doc.Code(shell_line(advice.variables))


def shell_line(variables: Mapping[str, str]) -> str:
    return " ".join(["export", *(f"{name}={shlex.quote(value)}" for name, value in variables.items())])


def _product_speed(speed: ProductSpeed | None, in_full: bool) -> Iterator[Block]:
    if speed is None or not (speed.is_advised or in_full):
        return
    yield Heading("Speed of the CPU's matrix product", 1)
    figures = f"Paddle's reaches {speed.gflops:.0f} GFLOPS here, and {speed.gflops_with_variables:.0f}"
    if speed.is_advised:
        yield Paragraph(f"{figures} in a new process with:")
        yield doc.Code(shell_line(speed.variables))
    else:
        yield Paragraph(f"{figures} with {', '.join(speed.variables)}, which is no clear gain.")


def _names(names: Sequence[str], in_full: bool) -> str:
    if in_full or len(names) <= _MOST_NAMES + 1:
        return ", ".join(names)
    return f"{', '.join(names[:_MOST_NAMES])} and {len(names) - _MOST_NAMES} more"
