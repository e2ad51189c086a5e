"""Unpatched models under `nd.enable`: in a half type on the CPU, and on a device that breaks the stock ones."""

import numpy as np
import paddle
import pytest

import normdispatch as nd
from models import zoo, zoo_on_device
from normdispatch.dtypes import HALVES
from normdispatch.verify.tolerances import tolerance
from support.devices import BROKEN_MATMUL, device_environment
from support.own_process import own_process
from support.tensors import values

FAULTS = f"{BROKEN_MATMUL},rsqrt:always=off,gelu:always=off10,tanh_grad:always=negated,silu:always=zeros,add:never=none"


@own_process(lambda _: device_environment(faults=FAULTS))
@pytest.mark.filterwarnings("ignore::normdispatch.DispatchWarning")
@pytest.mark.parametrize("name", zoo.ZOO)
def test_an_unpatched_model_is_right_on_a_faulty_device_with_strides_on(name):
    assert paddle.get_flags("FLAGS_use_stride_kernel")["FLAGS_use_stride_kernel"]
    nd.configure(disable="cpu")  # Its kernels would serve this device in place of the faulty ones.
    assert not zoo_on_device.is_stock_right("custom_cpu:0", name)
    zoo_on_device.assert_unpatched_matches_the_cpu("custom_cpu:0", name)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", ["Llama", "Qwen2", "BERT"])
def test_a_model_in_a_half_type_infers_generates_and_trains_on_the_cpu(name, dtype):
    """https://github.com/PaddlePaddle/PaddleNLP/issues/8685"""

    def losses(model):
        optimizer, found = paddle.optimizer.AdamW(1e-3, parameters=model.parameters(), multi_precision=True), []
        for _ in range(6):
            (loss := (zoo.ZOO[name].run(model, zoo.TINY).astype("float32") - 1).square().mean()).backward()
            optimizer.step()
            optimizer.clear_grad()
            found.append(float(loss))
        return np.array(found)

    wide, allowed = zoo.build(name), tolerance(dtype).guard
    expected = values(zoo.ZOO[name].run(wide, zoo.TINY))
    with nd.enable():
        model = zoo.build(name)
        model.to(dtype=dtype)
        output = zoo.ZOO[name].run(model, zoo.TINY)
        assert output.dtype == getattr(paddle, dtype)
        np.testing.assert_allclose(values(output), expected, rtol=0, atol=allowed * np.abs(expected).max())
        if zoo.ZOO[name].generates:
            assert np.shape(zoo.generate(name, model)) == np.shape(zoo.generate(name, wide))
        ours, right = losses(model), losses(wide)
    np.testing.assert_allclose(ours[0] - ours[1:], right[0] - right[1:], rtol=0, atol=allowed * right[0])
    assert ours[-1] < ours[0]
