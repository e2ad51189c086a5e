"""Lays out the versions, plugins and backends, for the report and for a check."""

from __future__ import annotations

from collections.abc import Sequence

from normdispatch.diagnostics.render.document import (
    BAD,
    NOTABLE,
    PLAIN,
    QUIET,
    Block,
    Entries,
    Heading,
    Paragraph,
    Span,
)
from normdispatch.testing.machine import Machine


def versions(machine: Machine) -> list[Block]:
    named = [value if name == "system" else f"{name} {value}" for name, value in machine.versions.items()]
    variables = " ".join(f"{name}={value}" for name, value in machine.variables.items())
    return [Paragraph(", ".join(named), QUIET), *([Paragraph(variables, NOTABLE)] if variables else [])]


def backends(machine: Machine, devices: Sequence[str]) -> list[Block]:
    rows = []
    for backend in machine.backends:
        facts = list(backend.problems)
        if any(backend.declares(device) for device in devices):
            facts.append(f"has run on {backend.tested_on}" if backend.tested_on else "does not say where it has run")
        elif backend.offers:
            facts.append(f"for {', '.join(dict.fromkeys(device for device, _, _ in backend.offers))}")
        label = Span(backend.name, NOTABLE if backend.problems else PLAIN)
        rows += [(label, fact if backend.offers else f"off: {fact}") for fact in facts]
    rows += [(Span(it.name, BAD), f"the plugin was skipped: {it.problem}") for it in machine.plugins if it.problem]
    return [Heading("Backends", 1), Entries(rows)]


def plugins(machine: Machine) -> list[Block]:
    return [Heading("Plugins", 1), Entries([(Span(plugin.name), plugin.distribution) for plugin in machine.plugins])]
