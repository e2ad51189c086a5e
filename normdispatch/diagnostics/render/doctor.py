"""Lays out a diagnosis: the faults, what was not compared, and the advice."""

from __future__ import annotations

from normdispatch.diagnostics.findings import DoctorFindings, Fault
from normdispatch.diagnostics.render.document import BAD, GOOD, Block, Heading, Paragraph, Span, section
from normdispatch.diagnostics.render.report import lay_out_advice


def lay_out(diagnosis: DoctorFindings, in_full: bool) -> list[Block]:
    runs = f"{diagnosis.runs} run{'s' * (diagnosis.runs != 1)} of the script"
    blocks: list[Block] = [Heading(f"Device {diagnosis.device}", 1)]
    if diagnosis.is_complete and not diagnosis.faults:
        blocks.append(Paragraph(f"No fault showed in {runs}.", GOOD))
    blocks += section(f"Faults, from {runs}", 2, list(map(_entry, diagnosis.faults)))
    blocks += section("Not compared", 2, [(Span("-"), note) for note in diagnosis.notes])
    return [*blocks, *lay_out_advice("Advice", diagnosis.advice, in_full)]


def _entry(fault: Fault) -> tuple[Span, str]:
    label = f"{fault.status.upper()} {fault.kernel or ''}".strip()
    place = f"in {fault.layer}" if fault.layer else "outside any layer"
    return Span(label, BAD), f"{place}, {fault.phase}: {fault.detail}"
