"""Audit npu:0, and name each primitive on stderr before Paddle logs the kernels that it runs."""

import sys

from normdispatch.diagnostics import worker
from normdispatch.diagnostics.probes import primitives

worker.note = lambda note: print("trying:", note.get("trying"), file=sys.stderr, flush=True)
primitives.audit("npu:0", list(primitives.ROWS), [])
