from pathlib import Path

from normdispatch.diagnostics.advice import find_advice
from normdispatch.diagnostics.audit import audit_primitives
from normdispatch.diagnostics.children import Children
from support.devices import BROKEN_MATMUL, device_environment, run_on_device

DEVICE = "custom_cpu:0"
STOCK_LLAMA = Path(__file__).with_name("programs") / "stock_llama.py"


def test_the_advice_makes_an_unpatched_llama_generate_and_train_on_a_broken_matmul():
    # With the flag alone, it gets past the missing `contiguous` to the product.
    child = run_on_device(STOCK_LLAMA, arguments=[DEVICE], faults=BROKEN_MATMUL, FLAGS_use_stride_kernel="0")
    assert "holds no memory" in child.stdout

    children = Children(device_environment(faults=BROKEN_MATMUL))
    advice = find_advice(children, DEVICE, [], audit_primitives(children, DEVICE), lambda children, cells: cells)
    assert {"matmul rank 3", "matmul rank 4"} <= set(advice.cured)
    assert advice.uncured == ()

    output = run_on_device(STOCK_LLAMA, arguments=[DEVICE, "--train"], faults=BROKEN_MATMUL, **advice.variables).stdout
    assert "stock: the CPU's tokens" in output
