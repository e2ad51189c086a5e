"""The results that users hold: what was found, with the means to print it."""

from __future__ import annotations

import dataclasses
import json
from typing import Any

from normdispatch.diagnostics import findings
from normdispatch.diagnostics.render import check, doctor, report
from normdispatch.diagnostics.render.document import Block, markdown
from normdispatch.diagnostics.render.terminal import plain_text
from normdispatch.testing.findings import Check as FoundCheck

_SCHEMA_VERSION = 1


class Printable:
    def blocks(self, in_full: bool) -> list[Block]:
        """Lay the result out: in full for a bug report, or else in short."""
        raise NotImplementedError

    def to_text(self, width: int = 80) -> str:
        return plain_text(self.blocks(False), width)

    def to_markdown(self) -> str:
        return markdown(self.blocks(True))

    def to_json(self) -> str:
        fields: Any = self
        return json.dumps({"schema_version": _SCHEMA_VERSION, **dataclasses.asdict(fields)}, indent=2)

    def __repr__(self) -> str:
        return self.to_text()


class Report(Printable, findings.ReportFindings):
    blocks = report.lay_out


class Check(Printable, FoundCheck):
    blocks = check.lay_out


class Diagnosis(Printable, findings.DoctorFindings):
    blocks = doctor.lay_out
