import functools
import importlib
import inspect
import sys
from types import SimpleNamespace

import paddle
import pytest
from paddlenlp.transformers.chatglm_v2.modeling_pp import RMSNormPipe
from paddlenlp.transformers.deberta.modeling import DebertaLayerNorm
from paddlenlp.transformers.llama import fusion_ops
from paddlenlp.transformers.llama.modeling import LlamaRMSNorm
from paddlenlp.transformers.llama.modeling_pp import LlamaRMSNormPipe
from paddlenlp.transformers.qwen.modeling_pp import QWenRMSNormPipe
from paddlenlp.transformers.squeezebert.modeling import SqueezeBertLayerNorm

import normdispatch as nd
from models.accuracy import StockRun
from models.comparing import (
    COARSEST_FIRST,
    DTYPE_PAIRS,
    EPSILON,
    WIDTH,
    assert_close,
    assert_patched_matches_stock,
    fused_kernel,
    random_tensor,
    set_random_weight,
)
from models.library_source import classes_with_rms_arithmetic, load_from_source
from normdispatch.models.libraries.paddlenlp import NORMS
from normdispatch.models.norms.formula import Formula
from normdispatch.models.replacement import Skip

MODELS = "paddlenlp.transformers"
COVERED = [path for path, entry in NORMS.items() if type(entry) is Formula and not entry.is_centred]
EXPERIMENTAL = [path for path in COVERED if ".experimental." in path]
WEIGHTLESS = [path for path in COVERED if path.endswith(".Norm")]
ORDINARY = [path for path in COVERED if path not in EXPERIMENTAL + WEIGHTLESS]

NOT_RMS_NORMS = {
    f"{MODELS}.reformer.modeling.LSHSelfAttention",  # normalises its keys inline
}


def short(value):
    return ".".join(value.split(".")[-3:])


@functools.cache
def load(path):
    if path in EXPERIMENTAL:  # these modules import fused ops that Paddle 3.3 has dropped
        return load_from_source(path)
    module, name = path.rsplit(".", 1)
    return getattr(importlib.import_module(module), name)


def build(cls, fused=False):
    config = SimpleNamespace(
        hidden_size=WIDTH,
        rms_norm_eps=EPSILON,
        layer_norm_epsilon=EPSILON,
        layernorm_epsilon=EPSILON,
        sequence_parallel=False,
        use_fused_rms_norm=fused,
        use_fast_layer_norm=False,
    )
    known = {"config": config, "hidden_size": WIDTH, "eps": EPSILON, "epsilon": EPSILON, "ipp": 0}
    return cls(**{name: known[name] for name in inspect.signature(cls.__init__).parameters if name in known})


@pytest.fixture(autouse=True)
def _without_a_mesh(monkeypatch):
    monkeypatch.setattr(paddle.distributed, "shard_tensor", lambda weight, *_: weight)
    for family in ("llama", "qwen"):
        monkeypatch.setattr(f"{MODELS}.{family}.modeling_auto.get_mesh", lambda *_: None)


def test_the_table_names_every_rms_norm_in_the_source():
    found = set(classes_with_rms_arithmetic("paddlenlp"))
    assert found - set(NORMS) == NOT_RMS_NORMS
    assert found >= set(COVERED)


@pytest.mark.parametrize("path", [path for path in NORMS if isinstance(NORMS[path], Skip)], ids=short)
def test_a_fused_decoder_stack_is_skipped(path):
    class Stack(load_from_source(path, Layer=paddle.nn.Layer)):
        __init__ = paddle.nn.Layer.__init__

    patch = nd.patch(Stack())
    assert patch.patched == ()
    assert "whole decoder stack" in patch.skipped[0].reason


@pytest.mark.parametrize(("x_dtype", "weight_dtype"), DTYPE_PAIRS)
@pytest.mark.parametrize("path", ORDINARY, ids=short)
def test_class_matches_stock(path, x_dtype, weight_dtype):
    layer = build(load(path))
    set_random_weight(layer, weight_dtype)
    assert_patched_matches_stock(layer, x_dtype)


@pytest.mark.parametrize("path", ORDINARY, ids=short)
def test_class_matches_stock_with_the_fused_config(monkeypatch, path):
    module = inspect.getmodule(load(path))
    monkeypatch.setattr(fusion_ops, "rms_norm_fused", fused_kernel)
    monkeypatch.setattr(module, "rms_norm_fused", fused_kernel, raising=False)
    for x_dtype, weight_dtype in [("bfloat16", "bfloat16"), ("float32", "float16"), ("bfloat16", "float32")]:
        layer = build(load(path), fused=True)
        set_random_weight(layer, weight_dtype)
        assert_patched_matches_stock(layer, x_dtype)


@pytest.mark.parametrize(("x_dtype", "weight_dtype"), [("float32", "bfloat16"), ("bfloat16", "bfloat16")])
def test_deepseek_matches_its_xpu_branch(monkeypatch, x_dtype, weight_dtype):
    monkeypatch.setattr(f"{MODELS}.deepseek_v2.modeling.get_env_device", lambda: "xpu")
    monkeypatch.setattr(paddle, "is_compiled_with_xpu", lambda: True)
    vendor_package = SimpleNamespace(xpu_rms_norm=lambda *arguments: [fused_kernel(*arguments)])
    monkeypatch.setitem(sys.modules, "paddle_xpu_nn", vendor_package)
    layer = build(load(f"{MODELS}.deepseek_v2.modeling.DeepseekV2RMSNorm"), fused=True)
    set_random_weight(layer, weight_dtype)
    assert_patched_matches_stock(layer, x_dtype)


@pytest.mark.parametrize(("x_dtype", "weight_dtype"), DTYPE_PAIRS)
def test_t5_rounds_to_float16_inside_auto_cast(x_dtype, weight_dtype):
    def call(layer, x):
        with paddle.amp.auto_cast():
            return layer(x)

    layer = build(load(f"{MODELS}.t5.modeling.T5LayerNorm"))
    set_random_weight(layer, weight_dtype)
    assert_patched_matches_stock(layer, x_dtype, call=call, via=["float16"])


def test_t5_takes_the_float32_shortcut_outside_auto_cast(monkeypatch):
    layer = build(load(f"{MODELS}.t5.modeling.T5LayerNorm"))
    nd.patch(layer)
    layer(x := paddle.ones([2, *layer.weight.shape]))
    monkeypatch.setattr(Formula, "casts", lambda *_: pytest.fail("the call took the general path"))
    layer(x)
    assert nd.stats().calls == {("rms_norm", "cpu"): 2}


@pytest.mark.parametrize("dtype", COARSEST_FIRST)
@pytest.mark.parametrize("path", WEIGHTLESS, ids=short)
def test_weightless_class_matches_stock(path, dtype):
    def call(layer, x):  # the stock class has no half kernels on a CPU
        is_stock_half = type(layer) is load(path) and x.element_size() == 2
        return layer(x.astype("float32")).astype(dtype) if is_stock_half else layer(x)

    assert_patched_matches_stock(build(load(path)), dtype, call=call)


@pytest.mark.parametrize("shape", [(16, WIDTH), (16, 1, WIDTH), (16, 2, WIDTH // 2)])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("path", EXPERIMENTAL, ids=short)
def test_experimental_class_normalises_from_axis_one(monkeypatch, path, dtype, shape):
    def fused_rms_norm(x, weight, bias, epsilon, begin_norm_axis):
        return [fused_kernel(x.flatten(begin_norm_axis), weight, epsilon).reshape(x.shape)]

    monkeypatch.setattr(paddle.incubate.nn.functional, "fused_rms_norm", fused_rms_norm)
    layer = build(load(path))
    set_random_weight(layer, dtype)
    assert_patched_matches_stock(layer, dtype, shape=shape)


@pytest.mark.parametrize("cls", [RMSNormPipe, QWenRMSNormPipe, LlamaRMSNormPipe])
def test_pipeline_stage_matches_stock(cls):
    rest = [paddle.ones([2, 8])]
    assert_patched_matches_stock(build(cls), "float32", call=lambda layer, x: layer((x, *rest)))


@pytest.mark.parametrize(("cls", "axis"), [(DebertaLayerNorm, 2), (SqueezeBertLayerNorm, 1)])
def test_a_layer_norm_of_the_library_matches_stock(cls, axis):
    layer, x = cls(WIDTH, 1e-3), random_tensor([2, WIDTH, 3]).swapaxes(1, axis) + 1
    set_random_weight(layer, "float32")
    layer.bias.set_value(random_tensor([WIDTH], seed=2))
    stock = StockRun(layer, lambda it: it(x.astype(it.weight.dtype)))
    assert [record.description for record in nd.patch(layer).patched] == ["nd.layer_norm"]
    stock.assert_matches(layer(x))
    assert nd.stats().calls["layer_norm", "cpu"] == 1


@pytest.mark.parametrize("path", ORDINARY + WEIGHTLESS, ids=short)
def test_class_passes_its_trial_and_so_needs_no_named_release(monkeypatch, path):
    monkeypatch.setattr("paddlenlp.__version__", "4.0.0")
    assert len(nd.patch(build(load(path))).patched) == 1


def test_a_fused_config_is_trusted_only_in_a_named_release(monkeypatch):
    monkeypatch.setattr("paddlenlp.__version__", "4.0.0")
    model = paddle.nn.LayerList([build(LlamaRMSNorm), build(LlamaRMSNorm, fused=True)])
    model[1].variance_epsilon *= 3  # Other tests lend the CPU a fused kernel, so this one needs a trial of its own.
    patch = nd.patch(model)
    assert [record.name for record in patch.patched] == ["0"]
    assert "3.0.0b4, not 4.0.0" in patch.skipped[0].reason


def test_a_change_of_config_is_followed():
    layer, x = build(LlamaRMSNorm), random_tensor([8, WIDTH], "bfloat16")
    set_random_weight(layer, "bfloat16")
    nd.patch(layer)
    rounded_twice = layer(x)
    layer.config.use_fused_rms_norm = True
    assert_close(layer(x), fused_kernel(x, layer.weight, EPSILON), "bfloat16")
    assert not paddle.equal_all(layer(x).astype("float32"), rounded_twice.astype("float32"))


def test_a_forward_that_other_code_replaced_is_skipped(monkeypatch):
    monkeypatch.setattr(LlamaRMSNorm, "forward", functools.wraps(LlamaRMSNorm.forward)(lambda self, x: x))
    patch = nd.patch(build(LlamaRMSNorm))
    assert patch.patched == ()
    assert "other code has replaced LlamaRMSNorm.forward" in patch.skipped[0].reason
