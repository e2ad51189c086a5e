from pathlib import Path

import pytest

from normdispatch.diagnostics.advice import Adviser
from normdispatch.diagnostics.audit import audit_primitives, list_kernels
from normdispatch.diagnostics.workers import Workers
from support.devices import BROKEN_MATMUL, device_environment
from support.processes import run_python

DEVICE = "custom_cpu:0"
STOCK_LLAMA = Path(__file__).with_name("programs") / "stock_llama.py"


@pytest.mark.large
def test_the_advice_makes_an_unpatched_llama_generate_and_train_on_a_broken_matmul():
    # The device has no `contiguous`, and a Llama writes through no view.
    device = device_environment(faults=BROKEN_MATMUL) | {"FLAGS_use_stride_kernel": "0"}
    assert "holds no memory" in run_python(STOCK_LLAMA, arguments=[DEVICE], **device).stdout

    with Workers(device) as workers:
        adviser = Adviser(workers, DEVICE, list_kernels(workers, DEVICE), lambda workers, cells: cells)
        advice = adviser.advise([], audit_primitives(workers, DEVICE))
    assert {"matmul rank 3", "matmul rank 4"} <= set(advice.cured)
    assert advice.uncured == ()

    output = run_python(STOCK_LLAMA, arguments=[DEVICE, "--train"], **device, **advice.variables).stdout
    assert "stock: the CPU's tokens" in output
