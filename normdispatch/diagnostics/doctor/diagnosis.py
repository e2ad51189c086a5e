"""What the doctor found. The field names are those of its JSON."""

from __future__ import annotations

from dataclasses import dataclass

from normdispatch.diagnostics.advice import shell_line
from normdispatch.diagnostics.document import (
    BAD,
    GOOD,
    NOTABLE,
    Block,
    Code,
    Heading,
    Paragraph,
    Printable,
    Span,
    section,
)
from normdispatch.diagnostics.findings import Advice


@dataclass(frozen=True)
class Fault:
    kernel: str | None  # It is as the black list spells it, or None where there is no such list.
    status: str  # WRONG, UNALLOCATED, RAISES, CRASH or HANG
    layer: str | None  # It is None outside any layer.
    phase: str  # "forward", "backward" or "optimizer"
    detail: str


@dataclass(frozen=True, repr=False)
class Diagnosis(Printable):
    device: str
    runs: int
    faults: tuple[Fault, ...]
    advice: Advice | None  # None if nothing is faulty
    notes: tuple[str, ...] = ()

    def blocks(self, in_full: bool) -> list[Block]:
        runs = f"{self.runs} runs of the script"
        blocks: list[Block] = [Heading(f"Device {self.device}", 1)]
        blocks += [] if self.faults else [Paragraph(f"No fault showed in {runs}.", GOOD)]
        blocks += [Paragraph(note, NOTABLE) for note in self.notes]
        blocks += section(f"Faults, from {runs}", 2, [_entry(fault) for fault in self.faults])
        if self.advice and self.advice.variables:
            blocks += [Heading("Advice", 2), Paragraph("With this, a new process gave the CPU's results:")]
            blocks += [Code(shell_line(self.advice))]
        elif self.advice:
            blocks += [Paragraph("No setting cured this.", BAD)]
        return blocks


def _entry(fault: Fault) -> tuple[Span, str]:
    label = f"{fault.status.upper()} {fault.kernel or ''}".strip()
    place = f"in {fault.layer}" if fault.layer else "outside any layer"
    return Span(label, BAD), f"{place}, {fault.phase}: {fault.detail}"
