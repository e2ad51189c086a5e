"""Whether MKL_DEBUG_CPU_TYPE=5 speeds up Paddle's matrix product on this CPU.

The MKL in Paddle's wheels keeps its AVX2 code for Intel's processors, unless that variable tells it otherwise.
"""

from __future__ import annotations

import contextlib
import platform

from normdispatch.diagnostics.findings import ProductSpeed
from normdispatch.diagnostics.workers import CHILD, Job, StartError, Workers

_VARIABLE, _VALUE = "MKL_DEBUG_CPU_TYPE", "5"
_JOB = Job(f"{CHILD}.speed:product_gflops")
_NO_ACCELERATORS = {"CUSTOM_DEVICE_ROOT": "", "CUDA_VISIBLE_DEVICES": "", "XPU_VISIBLE_DEVICES": ""}
# Work on the other thread of a core can slow a run by a third. Where the variable helps, it doubles the speed or more.
_CLEAR_GAIN = 1.5


def time_tuned_product(workers: Workers) -> float | None:
    """Return the GFLOPS with the variable, or None if it does not apply, is already set, or breaks the product.

    The child sees no accelerator, so it may run beside any other.
    """
    if platform.machine().lower() not in ("x86_64", "amd64") or workers.value_of(_VARIABLE):
        return None
    environment = {**workers.environment, **_NO_ACCELERATORS, _VARIABLE: _VALUE}
    with contextlib.suppress(StartError), Workers(environment, time_limit=workers.time_limit) as tuned:
        return _gflops(tuned)
    return None


def compare_products(workers: Workers, tuned: float | None) -> ProductSpeed | None:
    if tuned is None or (plain := _gflops(workers)) is None:
        return None
    return ProductSpeed(plain, {_VARIABLE: _VALUE}, tuned, is_advised=tuned >= _CLEAR_GAIN * plain)


def _gflops(workers: Workers) -> float | None:
    (outcome,) = workers.run("cpu: matrix product", [_JOB])
    return None if outcome.value is None else float(outcome.value)
