import functools
import importlib
import inspect
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from paddleformers.nn.pp_model import RMSNormPipe, parse_args
from paddleformers.transformers.configuration_utils import PretrainedConfig
from paddleformers.transformers.ernie4_5_moe_vl.model import modeling_moe_vl_pp
from paddleformers.transformers.gemma3_text.modeling import Gemma3RMSNormPipe

import normdispatch as nd
from models.comparing import (
    DTYPE_PAIRS,
    EPSILON,
    HALF,
    WIDTH,
    assert_patched_matches_stock,
    fused_kernel,
    random_tensor,
    set_random_weight,
)
from models.library_source import classes_with_rms_arithmetic, load_from_source
from normdispatch.models.libraries.paddleformers import NORMS
from normdispatch.models.replacement import Skip
from support.tensors import assert_close, values

COVERED = [path for path, entry in NORMS.items() if not isinstance(entry, Skip)]
GATED = "paddleformers.transformers.qwen3_next.modeling.Qwen3NextRMSNormGated"
SKIPPED = [path for path in NORMS if path not in COVERED]

# They call a FusedRMSLinear that they hold.
NOT_RMS_NORMS = {
    "paddleformers.cli.train.deepseek_v3_pretrain.modeling.DeepseekV2Attention",
    "paddleformers.cli.train.ernie_pretrain.models.ernie.modeling_moe.ErnieMoEAttention",
}


def short(value):
    return value.removeprefix("paddleformers.")


def fused_rms_norm_ext(x, weight, epsilon):
    return fused_kernel(x, weight, epsilon), None


@functools.cache
def load(path):
    # These modules import packages that exist only for GPUs.
    if ".qwen3_next." in path:
        return load_from_source(path, "Qwen3NextRMSNorm", RMSNormPipe=RMSNormPipe, parse_args=parse_args)
    if ".cli." in path:
        function = SimpleNamespace(apply=fused_kernel)
        return load_from_source(path, fused_rms_norm_ext=fused_rms_norm_ext, RmsNormFunction=function)
    module, name = path.rsplit(".", 1)
    return getattr(importlib.import_module(module), name)


def make_config(**options):
    config = PretrainedConfig()
    for name, value in {"hidden_size": WIDTH, "rms_norm_eps": EPSILON, **options}.items():
        setattr(config, name, value)
    return config


def build(cls, fused):
    config = make_config(fuse_rms_norm=fused)
    known = {"config": config, "hidden_size": WIDTH, "dim": WIDTH, "eps": EPSILON}
    arguments = {name: known[name] for name in inspect.signature(cls.__init__).parameters if name in known}
    return cls(**arguments) if arguments else cls(config)


def call(layer, x):
    name = type(layer).__name__
    if name.endswith("Gated"):
        return layer(x, gate=random_tensor(x.shape, x.dtype, seed=3))
    return layer((x, paddle.ones([2, 8])) if name.endswith("Pipe") else x)


@pytest.fixture(autouse=True)
def _with_a_fused_kernel(monkeypatch):
    for module in ("nn.norm", "transformers.ernie4_5_moe_vl.model.modeling"):
        monkeypatch.setattr(
            importlib.import_module(f"paddleformers.{module}"), "fused_rms_norm_ext", fused_rms_norm_ext
        )


def test_the_table_names_every_rms_norm_in_the_source():
    assert set(classes_with_rms_arithmetic("paddleformers")) - NOT_RMS_NORMS == set(NORMS)


@pytest.mark.parametrize(("x_dtype", "weight_dtype"), DTYPE_PAIRS)
@pytest.mark.parametrize("fused", [False, True], ids=["plain", "fused"])
@pytest.mark.parametrize("path", COVERED, ids=short)
def test_class_matches_stock(path, fused, x_dtype, weight_dtype):
    layer = build(load(path), fused)
    set_random_weight(layer, weight_dtype)
    if path != GATED or x_dtype != weight_dtype or x_dtype not in HALF:
        assert_patched_matches_stock(layer, x_dtype, call=call)
        return
    # The op does not round between the weight and the gate, so only the formula is a reference here.
    assert len(nd.patch(layer).patched) == 1
    x = random_tensor([2, 8, WIDTH], x_dtype)
    wide, gate = values(x), values(random_tensor(x.shape, x_dtype, seed=3))
    normalised = wide / np.sqrt((wide * wide).mean(-1, keepdims=True) + EPSILON)
    assert_close(y := call(layer, x), normalised * values(layer.weight) * gate / (1 + np.exp(-gate)))
    assert (y.dtype, nd.stats().calls["rms_norm", "cpu"]) == (x.dtype, 1)


@pytest.mark.parametrize("cls", [RMSNormPipe, Gemma3RMSNormPipe])
def test_pipeline_stage_matches_stock(cls):
    layer = build(cls, fused=False)
    set_random_weight(layer, "float32")
    assert_patched_matches_stock(layer, "float32", call=call)


def test_a_pipeline_stage_behind_a_decorator_matches_stock():
    layer = modeling_moe_vl_pp.RMSNormPipe(make_config(fuse_rms_norm=False, modality_detach=False))
    assert_patched_matches_stock(layer, "float32", call=lambda layer, x: layer((paddle.zeros([2, 8]), x))[1])


# A pipeline stage marks its inputs as frozen, which only a named release is trusted to do as we know it. The
# pre-training DeepseekV2RMSNorm always calls a fused kernel, so a CPU cannot try it.
NEED_A_NAMED_RELEASE = "Pipe", "deepseek_v3_pretrain.modeling.DeepseekV2RMSNorm"


@pytest.mark.parametrize("path", [it for it in COVERED if not it.endswith(NEED_A_NAMED_RELEASE)], ids=short)
def test_class_passes_its_trial_and_so_needs_no_named_release(monkeypatch, path):
    monkeypatch.setattr("paddleformers.__version__", "9.0.0")
    assert len(nd.patch(build(load(path), fused=False)).patched) == 1


def test_the_gated_norm_without_its_gate_gets_the_stock_error():
    layer = load(GATED)(WIDTH)
    nd.patch(layer)
    with pytest.raises(AttributeError, match="NoneType"):
        layer(random_tensor([2, WIDTH]))


@pytest.mark.parametrize("path", SKIPPED, ids=short)
def test_a_norm_fused_with_a_linear_layer_is_skipped(path):
    class Fused(load(path)):
        __init__ = paddle.nn.Layer.__init__

    patch = nd.patch(Fused())
    assert patch.patched == ()
    assert "fused with a linear layer" in patch.skipped[0].reason
