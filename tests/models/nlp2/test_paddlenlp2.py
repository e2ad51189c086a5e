"""PaddleNLP 2.8.1, whose attention layers call their function by name and give it fewer parameters."""

import copy
import functools

import paddle
import pytest
from paddlenlp import transformers
from paddlenlp.transformers.mixtral import modeling as mixtral

import normdispatch as nd
from models.accuracy import StockRun
from models.flash import assert_flash_matches_dense
from models.language_models import (
    LAYERS,
    SIZES,
    assert_patch_keeps,
    calls_of,
    decode,
    left_padding,
    logits_and_gradients,
    token_ids,
)
from models.proxy import Proxy

every_family = pytest.mark.parametrize("family", ["Llama", "Mixtral"])
padded = functools.partial(logits_and_gradients, attention_mask=left_padding())


@pytest.fixture(autouse=True)
def working_router(monkeypatch):
    """Mixtral's router raises on Paddle 3.3, patched or not, unless `where` gives its indices as columns."""
    monkeypatch.setattr(mixtral, "paddle", Proxy(paddle, where=where_with_columns))


def where_with_columns(condition, *choices):
    return paddle.where(condition, *choices) if choices else paddle.nonzero(condition).split(condition.ndim, axis=1)


def small_model(family, **options):
    paddle.seed(0)
    config = getattr(transformers, f"{family}Config")(**SIZES, num_local_experts=2, use_cache=False, **options)
    return getattr(transformers, f"{family}ForCausalLM")(config)


@every_family
def test_logits_and_gradients_with_left_padding(family):
    assert_patch_keeps(small_model(family), padded, fused=LAYERS)
    assert calls_of("rms_norm") == 2 * LAYERS + 1


@every_family
def test_decoding_with_a_cache(family):
    assert_patch_keeps(small_model(family), decode, fused=3 * LAYERS)


def test_alibi():
    assert_patch_keeps(small_model("Llama", alibi=True), padded, fused=LAYERS)


def test_recomputing_the_core_attention():
    model = small_model("Llama", recompute_granularity="core_attn")
    for layer in model.llama.layers:
        layer.self_attn.enable_recompute = layer.self_attn.layerwise_recompute = True
    assert_patch_keeps(model, padded, fused=2 * LAYERS)


@every_family
@pytest.mark.parametrize("call", ["unmasked", "padded", "cached"])
def test_flash_attention_matches_the_plain_model(family, call):
    assert_flash_matches_dense(small_model(family, use_flash_attention=True), small_model(family), call)


def test_a_copy_stays_patched_and_undo_restores_every_class():
    model = small_model("Llama")
    classes = [type(layer) for layer in model.sublayers()]
    patch = nd.patch(model)
    copy.deepcopy(model)(token_ids())
    assert calls_of("attention") == LAYERS
    patch.undo()
    assert all(type(layer) is cls for layer, cls in zip(model.sublayers(), classes, strict=True))


@pytest.mark.parametrize(
    ("family", "options"), [("Bert", {}), ("GPT", {}), ("QWen", {"kv_channels": 16, "seq_length": 32})]
)
def test_a_family_without_a_row(family, options):
    def run(model):
        return model(token_ids())[0]

    paddle.seed(0)
    model = getattr(transformers, f"{family}Model")(getattr(transformers, f"{family}Config")(**SIZES, **options))
    model.eval()
    stock = StockRun(model, run)
    nd.patch(model)
    stock.assert_matches(run(model))
    assert calls_of("attention") + calls_of("attention.matmul") >= LAYERS
