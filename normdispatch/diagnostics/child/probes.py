"""Tries a reproducer's call in a worker, which may die of it."""

from __future__ import annotations

from typing import Any

import paddle

from normdispatch.diagnostics import reproduce
from normdispatch.diagnostics.child import worker
from normdispatch.testing.survey import device_answers


def probe(call: dict[str, Any]) -> bool:
    """Return whether the call shows a fault. A failure before the note is the call's own, and says nothing."""
    previous = paddle.get_device()
    try:
        expected = reproduce.reference(call)
        worker.note(reproduce.CPU_HAS_RUN)
        try:
            return reproduce.fault_in(call, expected) is not None
        except Exception:
            if not device_answers():
                worker.retire_after_this_job()
            return True
    finally:
        paddle.set_device(previous)
