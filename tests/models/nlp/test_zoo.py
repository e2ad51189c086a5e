import numpy as np
import pytest

import normdispatch as nd
from models import zoo, zoo_on_device
from models.accuracy import StockRun
from support.devices import BROKEN_MATMUL, device_environment
from support.own_process import own_process

FAULTS = f"{BROKEN_MATMUL},rsqrt:always=off"
WITHOUT_PRODUCTS = {"ResNet-18", "GroupNorm net"}


def assert_only_the_cpu_kernels_ran(name):
    stats = nd.stats()
    assert {op for op, _ in stats.calls} - {"batch_norm.running"} == zoo.ZOO[name].ops
    assert {backend for _, backend in stats.calls} == {"cpu"}
    assert not stats.fallbacks


@pytest.mark.parametrize("name", zoo.ZOO)
def test_a_patched_model_keeps_its_output_and_gradients_on_the_fused_ops(name):
    model = zoo.build(name)
    stock = StockRun(model, lambda model: zoo.output_and_gradients(name, model))
    assert nd.patch(model).skipped == ()
    nd.reset_stats()
    stock.assert_matches(zoo.output_and_gradients(name, model))
    assert_only_the_cpu_kernels_ran(name)


@pytest.mark.parametrize("name", [name for name, member in zoo.ZOO.items() if member.generates])
def test_a_patched_model_generates_the_same_tokens_with_a_cache(name):
    model = zoo.build(name)
    expected = zoo.generate(name, model)
    nd.patch(model)
    nd.reset_stats()
    np.testing.assert_array_equal(zoo.generate(name, model), expected)
    assert_only_the_cpu_kernels_ran(name)


@pytest.mark.parametrize("name", ["GPT", "Bloom", "ChatGLMv2"])
def test_a_config_that_selects_flash_attention_runs_on_the_fused_op(name):
    def run(model):
        # ChatGLMv2's flash branch mixes up the sequences of a larger batch.
        return model(zoo.token_ids(zoo.TINY)[:1], use_cache=False)[0]

    stock = StockRun(zoo.build(name), run)
    model = zoo.build(name, use_flash_attention=True)
    nd.patch(model)
    nd.reset_stats()
    stock.assert_matches(run(model))
    assert nd.stats().calls["attention", "cpu"] == zoo.TINY.layers


@own_process(lambda _: {"FLAGS_use_stride_kernel": "0", **device_environment(faults=FAULTS)})
@pytest.mark.filterwarnings("ignore::normdispatch.DispatchWarning")
@pytest.mark.parametrize("name", zoo.ZOO)
def test_a_patched_model_is_right_on_a_device_that_breaks_the_stock_one(name):
    assert zoo_on_device.is_stock_right("custom_cpu:0", name) == (name in WITHOUT_PRODUCTS)
    zoo_on_device.assert_patched_matches_the_cpu("custom_cpu:0", name)
