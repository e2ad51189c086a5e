from normdispatch.diagnostics.advice import find_advice
from normdispatch.diagnostics.audit import audit_primitives
from normdispatch.diagnostics.children import Children
from support.devices import BROKEN_MATMUL, device_environment, run_on_device

DEVICE = "custom_cpu:0"
GENERATE = f"""
from models.llama_on_device import stock_outcome

print("stock:", stock_outcome({DEVICE!r}))
"""
TRAIN = f"""
import paddle
from models.comparing import assert_close
from models.llama_on_device import llama_on, train

losses = [train(llama_on(device), frozen_norms=False) for device in ({DEVICE!r}, "cpu")]
assert_close(*map(paddle.to_tensor, losses))
"""


def test_the_advice_makes_an_unpatched_llama_generate_and_train_on_a_broken_matmul():
    # With the flag alone, it gets past the missing `contiguous` to the product.
    assert "holds no memory" in run_on_device(GENERATE, faults=BROKEN_MATMUL, FLAGS_use_stride_kernel="0").stdout

    children = Children(device_environment(faults=BROKEN_MATMUL))
    advice = find_advice(children, DEVICE, [], audit_primitives(children, DEVICE), lambda children, cells: cells)
    assert {"matmul rank 3", "matmul rank 4"} <= set(advice.cured)
    assert advice.uncured == ()

    output = run_on_device(GENERATE + TRAIN, faults=BROKEN_MATMUL, **advice.variables).stdout
    assert "stock: the CPU's tokens" in output
