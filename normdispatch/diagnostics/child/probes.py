"""Tries a reproducer's call in a worker, which may die of it."""

from __future__ import annotations

from typing import Any

import paddle

from normdispatch.diagnostics import reproduce
from normdispatch.diagnostics.child import worker
from normdispatch.diagnostics.findings import UNALLOCATED
from normdispatch.testing.findings import OK, RAISES, WRONG
from normdispatch.testing.survey import device_answers


def probe(call: dict[str, Any]) -> str:
    """Return the status that the call shows. A failure before the note is the call's own, and says nothing."""
    previous = paddle.get_device()
    try:
        expected = reproduce.reference(call)
        worker.note(reproduce.CPU_HAS_RUN)
        try:
            fault = reproduce.fault_in(call, expected)
            return OK if fault is None else UNALLOCATED if fault.endswith(reproduce.NO_MEMORY) else WRONG
        except Exception:
            if not device_answers():
                worker.retire_after_this_job()
            return RAISES
    finally:
        paddle.set_device(previous)
