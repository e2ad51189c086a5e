"""Lays out a diagnosis: the faults, what was not compared, and the advice."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from normdispatch.diagnostics.findings import DoctorFindings, Fault, HostKernel
from normdispatch.diagnostics.render.document import BAD, GOOD, QUIET, Block, Heading, Paragraph, Span, Table, section
from normdispatch.diagnostics.render.report import lay_out_advice
from normdispatch.errors import printable

_MOST_ROWS = 8


def lay_out(diagnosis: DoctorFindings, in_full: bool) -> list[Block]:
    runs = f"{diagnosis.runs} run{'s' * (diagnosis.runs != 1)} of the script"
    blocks: list[Block] = [Heading(f"Device {diagnosis.device}", 1)]
    if diagnosis.faults and diagnosis.versions:
        blocks.append(Paragraph(", ".join(f"{name} {it}" for name, it in diagnosis.versions.items()), QUIET))
    if diagnosis.is_complete and not diagnosis.faults:
        blocks.append(Paragraph(f"No fault showed in {runs}.", GOOD))
    blocks += section(f"Faults, from {runs}", 2, [row for it in diagnosis.faults for row in _rows(it)])
    blocks += _on_cpu(diagnosis.on_cpu, in_full)
    blocks += section("Not compared", 2, [(Span("-"), note) for note in diagnosis.notes])
    return [*blocks, *lay_out_advice("Advice", diagnosis.advice, in_full)]


def entry_for(fault: Fault) -> tuple[Span, str]:
    label = f"{fault.status.upper()} {printable(fault.kernel or '')}".strip()
    place = f"in {fault.layer}" if fault.layer else "outside any layer"
    where = [place, fault.phase, fault.line, None if fault.rank is None else f"rank {fault.rank}"]
    return Span(label, BAD), f"{', '.join(filter(None, where))}: {fault.detail}"


def _rows(fault: Fault) -> Iterator[tuple[Span, str]]:
    yield entry_for(fault)
    if fault.call and "inputs" in fault.call:
        arguments = ", ".join(map(_spelt, [*fault.call["inputs"], *fault.call["attributes"]]))
        yield Span(""), printable(f"{fault.registered_name}({arguments})") + (f", {fault.onset}" if fault.onset else "")
    if fault.reproducer:
        warning = " It needs your own tensors, in the .npz file beside it. Look before you send them to anyone."
        yield Span(""), f"{printable(fault.reproducer)} shows it.{warning * fault.has_your_tensors}"


def _spelt(argument: Any) -> str:
    if isinstance(argument, dict):
        return f"{argument['dtype']} {argument.get('shape', '')}".strip()
    return f"[{', '.join(map(_spelt, argument))}]" if isinstance(argument, list) else repr(argument)


def _on_cpu(kernels: Sequence[HostKernel], in_full: bool) -> Iterator[Block]:
    if not kernels:
        return
    yield Heading("What ran on the CPU in the device's place", 2)
    shown = kernels if in_full else kernels[:_MOST_ROWS]
    texts = [(printable(it.kernel), f"{it.calls:,}", f"{it.seconds:.4f}", f"{it.bytes_copied:,}") for it in shown]
    yield Table(["kernel", "calls", "seconds", "bytes copied"], [list(map(Span, it)) for it in texts])
    if len(kernels) > len(shown):
        yield Paragraph(f"--markdown and --json have {len(kernels) - len(shown)} more.", QUIET)
