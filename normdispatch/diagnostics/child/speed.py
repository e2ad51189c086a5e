"""Timing the chosen backend beside the composed path, and Paddle's matrix product."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

from normdispatch._paddle.devices import default_place
from normdispatch._paddle.tensors import read_elements
from normdispatch.diagnostics.child.worker import note
from normdispatch.diagnostics.findings import Timing
from normdispatch.dispatch.contract import COMPOSED
from normdispatch.dispatch.settings import scoped, settings
from normdispatch.errors import KernelError
from normdispatch.testing.run import CaseRun
from normdispatch.testing.suites import all_suites
from normdispatch.testing.survey import places
from normdispatch.verify.statistics import reset_stats, stats

_BATCHES, _SECONDS_A_BATCH = 5, 0.02
_PRODUCT_SIZE, _PRODUCTS = 512, 20


def time_op(device: str, op: str, phase: str) -> Timing:
    note("timing")
    case = all_suites()[op].timed
    run = CaseRun(case, places()[device])
    trainable = [run.inputs[name] for name in case.trainable]
    grads = [output.detach() for output in run.call() if not output.stop_gradient]

    def step() -> Any:
        if phase == "training":
            return paddle.grad([output for output in run.call() if not output.stop_gradient], trainable, grads)[0]
        with paddle.no_grad():
            return run.call()[0]

    step()
    reset_stats()
    chosen = _microseconds(step)
    served = [backend for (_, backend), _ in stats().calls.items()]
    backend = max(served, key=served.count)
    composed = chosen if set(served) == {COMPOSED} else None
    if composed is None and not any(entry.partition(":")[0] == COMPOSED for entry in settings().disable):
        try:
            with scoped(backends=(COMPOSED,)):
                composed = _microseconds(step)
        except (KernelError, OSError):  # A backward raises the latter.
            pass
    return Timing(op, tuple(trainable[0].shape), case.dtype, phase, backend, chosen, composed)


def product_gflops() -> float | None:
    """Return the speed of the CPU's best run, which other work disturbs least, or None if the result is wrong."""
    note("timing")
    values = np.random.default_rng(0).integers(-4, 5, (_PRODUCT_SIZE, _PRODUCT_SIZE)).astype(np.float32)
    seconds = []
    with default_place(paddle.CPUPlace()):
        x = paddle.to_tensor(values, place=paddle.CPUPlace())
        for _ in range(_PRODUCTS):
            start = time.perf_counter()
            product = paddle.matmul(x, x)
            seconds.append(time.perf_counter() - start)
    is_right = np.array_equal(product.numpy(), values @ values)  # Sums of small whole numbers are exact.
    return 2e-9 * _PRODUCT_SIZE**3 / min(seconds) if is_right else None


def _microseconds(step: Callable[[], Any]) -> float:
    def batch(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = step()
        read_elements(result, 0, 1)  # This waits for the device.
        return (time.perf_counter() - start) / calls

    batch(2)
    calls = max(1, int(_SECONDS_A_BATCH / batch(1)))
    return 1e6 * statistics.median(batch(calls) for _ in range(_BATCHES))
