"""Whether MKL_DEBUG_CPU_TYPE=5 speeds up Paddle's matrix product on this CPU.

The MKL in Paddle's wheels keeps its AVX2 code for Intel's processors, unless that variable tells it otherwise.
"""

from __future__ import annotations

import platform

from normdispatch.diagnostics.audit import value_in
from normdispatch.diagnostics.children import Children, Job, StartError
from normdispatch.diagnostics.findings import ProductSpeed

_VARIABLE, _VALUE = "MKL_DEBUG_CPU_TYPE", "5"
_JOB = Job("normdispatch.diagnostics.probes.speed:product_gflops", {})
_NO_ACCELERATORS = {"CUSTOM_DEVICE_ROOT": "", "CUDA_VISIBLE_DEVICES": "", "XPU_VISIBLE_DEVICES": ""}
# Work on the other thread of a core can slow a run by a third. Where the variable helps, it doubles the speed or more.
_CLEAR_GAIN = 1.5


def time_tuned_product(children: Children) -> float | None:
    """Return the GFLOPS with the variable, or None if it does not apply, is already set, or breaks the product.

    The child sees no accelerator, so it may run beside any other.
    """
    if platform.machine().lower() not in ("x86_64", "amd64") or value_in(children, _VARIABLE):
        return None
    environment = {**children.environment, **_NO_ACCELERATORS, _VARIABLE: _VALUE}
    try:
        return _gflops(Children(environment, time_limit=children.time_limit))
    except StartError:
        return None


def compare_products(children: Children, tuned: float | None) -> ProductSpeed | None:
    if tuned is None or (plain := _gflops(children)) is None:
        return None
    return judge_speeds(plain, tuned)


def judge_speeds(plain: float, tuned: float) -> ProductSpeed:
    return ProductSpeed(plain, {_VARIABLE: _VALUE}, tuned, is_advised=tuned >= _CLEAR_GAIN * plain)


def _gflops(children: Children) -> float | None:
    (outcome,) = children.run("cpu: matrix product", [_JOB])
    return None if outcome.value is None else float(outcome.value)
