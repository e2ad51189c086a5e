import copy
import functools
import sys
import types
from unittest import mock

import paddle
import pytest
from paddleformers import transformers
from paddleformers.nn.attention.interface import ALL_ATTENTION_FUNCTIONS

import normdispatch as nd
from models.accuracy import StockRun
from models.comparing import random_tensor
from models.flash import CALLS, assert_flash_matches_dense
from models.language_models import (
    BATCH,
    LAYERS,
    LENGTH,
    SIZES,
    assert_patch_keeps,
    calls_of,
    decode,
    left_padding,
    logits_and_gradients,
    token_ids,
)

EXTRA_SIZES = {
    "Llama": {},
    "Phi3": {"pad_token_id": 0},
    "Ernie4_5": {"head_dim": 16},
    "Gemma3": {"head_dim": 16, "sliding_window": 4},
    "DeepseekV3": {
        "num_key_value_heads": 4,
        "first_k_dense_replace": LAYERS,
        "num_nextn_predict_layers": 0,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
        "v_head_dim": 12,
        "rope_scaling": {"type": "linear", "factor": 1.0},
    },
}
padded = functools.partial(logits_and_gradients, attention_mask=left_padding())
flash_implementations = pytest.mark.parametrize("name", ["sdpa", "flashmask"])


@pytest.fixture(autouse=True)
def importable_deepseek(monkeypatch):
    """Its module imports the compiled ops of expert parallelism, which a dense model never calls."""
    monkeypatch.setitem(sys.modules, "paddleformers.transformers.fused_a2a", mock.Mock())


def small_model(family, **options):
    paddle.seed(0)
    config_class = getattr(transformers, "Gemma3TextConfig" if family == "Gemma3" else f"{family}Config")
    config = config_class(**SIZES | EXTRA_SIZES.get(family, {}) | {"use_cache": False} | options)
    config.fuse_rms_norm = False
    return getattr(transformers, f"{family}ForCausalLM")(config)


@pytest.mark.parametrize("family", EXTRA_SIZES)
def test_logits_and_gradients_with_left_padding(family):
    assert_patch_keeps(small_model(family), padded, fused=LAYERS)
    assert calls_of("attention", backward=True) == LAYERS


# The stock DeepseekV3 misreads the length of its cache, and raises.
@pytest.mark.parametrize("family", [it for it in EXTRA_SIZES if it != "DeepseekV3"])
def test_decoding_with_a_cache(family):
    model = small_model(family)
    model.eval()
    assert_patch_keeps(model, decode, fused=3 * LAYERS)


def test_a_sparse_mask_of_packed_documents():
    ends = paddle.to_tensor([5] * 5 + [LENGTH] * (LENGTH - 5), "int32").tile([BATCH, 1, 1]).unsqueeze(-1)
    run = functools.partial(logits_and_gradients, attn_mask_startend_row_indices=ends)
    assert_patch_keeps(small_model("Llama"), run, fused=LAYERS)


def test_dropout_follows_the_seed_in_training_and_is_off_otherwise():
    def logits(seed):
        paddle.seed(seed)
        return model(token_ids())[0].tolist()

    model = small_model("Llama", attention_dropout=0.5)
    model.eval()
    assert_patch_keeps(model, padded, fused=LAYERS)
    nd.patch(model)
    model.train()
    assert logits(1) == logits(1) != logits(2)


def test_a_hook_or_a_direct_call_gets_the_weights():
    def run(model):
        layer, seen = model.model.layers[0].self_attn, {}
        hooks = [
            layer.register_forward_pre_hook(lambda _, *inputs: seen.update(inputs=inputs), with_kwargs=True),
            layer.register_forward_post_hook(lambda _, inputs, outputs: seen.update(hooked=outputs[1])),
        ]
        model(token_ids())
        for hook in hooks:
            hook.remove()
        arguments, keywords = seen["inputs"]
        return {"hooked": seen["hooked"], "called": layer(*arguments, **keywords)[1]}

    assert_patch_keeps(small_model("Llama"), run, fused=LAYERS - 1, by_steps=2)


@pytest.mark.parametrize("family", ["Gemma3", "Ernie4_5"])
def test_output_attentions(family):
    def run(model):
        return dict(enumerate(model(token_ids(), output_attentions=True, return_dict=True).attentions))

    assert_patch_keeps(small_model(family), run, by_steps=LAYERS)


def test_recompute():
    model = small_model("Llama")
    model.config.recompute_granularity, model.config.recompute_method = "full", "uniform"
    model.config.recompute_num_layers = 1
    assert_patch_keeps(model, padded, fused=2 * LAYERS)


def test_recomputing_the_attention_layer_alone_stays_fused():
    model = small_model("DeepseekV3", recompute_granularity="selective", recompute_modules=["full_attn"])
    assert_patch_keeps(model, padded, fused=2 * LAYERS)


def implemented_by(name, family, **options):
    model = small_model(family, **options)
    for layer in model.sublayers(include_self=True):
        if hasattr(layer, "config"):
            layer.config._attn_implementation = name
        if hasattr(layer, "attn_implementation"):
            layer.attn_implementation = name
    return model


@flash_implementations
@pytest.mark.parametrize("family", ["Llama", "Ernie4_5"])
@pytest.mark.parametrize("call", CALLS)
def test_a_flash_implementation_matches_the_eager_model_with_a_dense_mask(name, family, call):
    assert_flash_matches_dense(implemented_by(name, family), small_model(family), call)


def test_deepseek_scales_its_own_queries_for_flashmask():
    assert_flash_matches_dense(implemented_by("flashmask", "DeepseekV3"), small_model("DeepseekV3"), "packed")


@pytest.mark.parametrize("name", ["eager", "sdpa", "flashmask"])
@pytest.mark.parametrize("call", ["unmasked", "packed"])
def test_attention_sinks(name, call):
    def with_sinks(name):
        sizes = {"head_dim": 16, "num_local_experts": 1, "num_experts_per_tok": 1}
        model = implemented_by(name, "GptOss", layer_types=["full_attention"] * LAYERS, **sizes)
        for layer in model.model.layers:
            layer.self_attn.sinks.set_value(random_tensor([4]))
        return model

    results = assert_flash_matches_dense(with_sinks(name), with_sinks("eager"), call)
    assert results["model.layers.0.self_attn.sinks"].numpy().all()


def test_an_unknown_implementation_runs_as_it_is(monkeypatch):
    def mine(module, query, **options):
        return query.transpose([0, 2, 1, 3]).flatten(2) + options["value"].mean() + options["key"].mean(), None

    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._local_mapping, "mine", mine)
    assert_patch_keeps(implemented_by("mine", "Llama"), padded)


def test_a_release_that_computes_something_else_runs_with_a_warning(monkeypatch):
    stock = ALL_ATTENTION_FUNCTIONS["eager"]
    names = stock.__globals__ | {"repeat_kv": lambda states, repeats: states.tile([1, repeats, 1, 1])}
    changed = types.FunctionType(stock.__code__, names, None, stock.__defaults__)
    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._local_mapping, "eager", changed)
    with pytest.warns(nd.DispatchWarning, match="eager_attention_forward runs its stock code"):
        assert_patch_keeps(small_model("Llama"), padded, fused=LAYERS)


def test_an_eager_function_of_the_users_still_runs(monkeypatch):
    stock = ALL_ATTENTION_FUNCTIONS["eager"]

    def sharper(module, query, **options):
        return stock(module, 2 * query, **options)

    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._local_mapping, "eager", sharper)
    assert_patch_keeps(small_model("Llama"), padded, fused=LAYERS)


@pytest.mark.parametrize("norm", ["layers.0.input_layernorm", "layers.1.post_attention_layernorm", "norm"])
def test_the_comparison_catches_one_norm_that_is_off_by_a_thousandth(norm):
    model = small_model("Llama")
    stock = StockRun(model, padded)
    nd.patch(model)
    stock.assert_matches(padded(model))
    dict(model.model.named_sublayers())[norm].register_forward_post_hook(lambda layer, inputs, y: y * 1.001)
    with pytest.raises(AssertionError, match="is off by"):
        stock.assert_matches(padded(model))


def test_a_copy_stays_patched_and_another_model_stays_stock():
    model, other = small_model("Llama"), small_model("Llama")
    nd.patch(model)
    stock = StockRun(other, lambda model: model(token_ids())[0])
    assert calls_of("attention") == 0
    stock.assert_matches(copy.deepcopy(model)(token_ids())[0])
    assert calls_of("attention") == LAYERS
