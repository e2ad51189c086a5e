"""Audit npu:0, and name each primitive on stderr before Paddle logs the kernels that it runs."""

import sys

from normdispatch.diagnostics.child import primitives, worker
from normdispatch.testing.findings import RUNNING

worker.note = lambda it: print("trying:", it.name if it.status == RUNNING else None, file=sys.stderr, flush=True)
primitives.audit("npu:0", list(primitives.ROWS), [])
