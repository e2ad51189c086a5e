import copy
import functools
import math
import pickle
import sys
import types

import paddle
import pytest
from paddlenlp import transformers
from paddlenlp.transformers.llama import modeling as llama

import normdispatch as nd
from models.accuracy import StockRun
from models.comparing import random_tensor
from models.flash import assert_flash_matches_dense
from models.language_models import (
    BATCH,
    LAYERS,
    LENGTH,
    assert_patch_keeps,
    calls_of,
    decode,
    gradients,
    left_padding,
    logits_and_gradients,
    token_ids,
)
from models.nlp_families import FAMILIES, small_model
from models.proxy import Proxy
from normdispatch.models import devices
from normdispatch.models.attention import paddlenlp as paddlenlp_attention
from support.tensors import assert_close

every_family = pytest.mark.parametrize("family", FAMILIES)
with_a_function = pytest.mark.parametrize("family", [it for it in FAMILIES if it != "Mistral"])
padded = functools.partial(logits_and_gradients, attention_mask=left_padding())


def attention_layer(family, **options):
    layers = small_model(family, **options).sublayers()
    return next(layer for layer in layers if type(layer).__name__ == f"{family}Attention")


def call(layer, shape=(BATCH, LENGTH, 64), **inputs):
    """The layer's output and weights, and every gradient."""
    x = random_tensor(shape)
    x.stop_gradient = False
    inputs.setdefault("position_ids", paddle.arange(LENGTH).expand([BATCH, -1]))
    output, weights = layer(x, output_attentions=True, **inputs)[:2]
    loss = (output * random_tensor(output.shape, seed=1)).sum() + (weights * weights).sum()
    return {"output": output, "weights": weights, **gradients(layer, loss), "x": x.grad}


@every_family
def test_logits_and_gradients_with_left_padding(family):
    assert_patch_keeps(small_model(family), padded, fused=LAYERS)
    assert calls_of("attention", backward=True) == LAYERS


@every_family
def test_decoding_with_a_cache(family):
    model = small_model(family)
    model.eval()
    assert_patch_keeps(model, decode, fused=3 * LAYERS)


@every_family
@pytest.mark.parametrize("key_heads", [1, 4])
def test_a_layer_without_a_mask_and_its_weights(family, key_heads):
    assert_patch_keeps(attention_layer(family, num_key_value_heads=key_heads), call, by_steps=int(family != "Mistral"))
    assert calls_of("attention.matmul") == 2


@every_family
def test_a_cache_without_a_mask(family):
    def run(layer):
        past = random_tensor([BATCH, 2, 5, 16] if family == "Mistral" else [BATCH, 5, 2, 16])
        return call(layer, past_key_value=(past, past))

    assert_patch_keeps(attention_layer(family), run, by_steps=int(family != "Mistral"))
    assert calls_of("attention.matmul") == 2


@with_a_function
def test_a_trainable_mask_in_any_shape_of_the_right_size(family):
    def run(layer):
        mask = random_tensor([BATCH, LENGTH * LENGTH], seed=3)
        mask.stop_gradient = False
        return call(layer, attention_mask=mask) | {"mask": mask.grad}

    assert_patch_keeps(attention_layer(family), run, by_steps=1)


def test_llama_with_alibi_and_left_padding():
    assert_patch_keeps(small_model("Llama", alibi=True), padded, fused=LAYERS)


@pytest.mark.parametrize("family", ["Llama", "Gemma"])
def test_alibi_without_a_mask(family):
    def run(layer):
        return call(layer, alibi=random_tensor([BATCH * 4, 1, LENGTH], seed=3))

    assert_patch_keeps(attention_layer(family), run, by_steps=1)


@pytest.mark.parametrize("family", ["Gemma", "Mixtral", "Qwen2", "Qwen2Moe"])
def test_dropout_has_its_rate_in_training_and_is_off_otherwise(family):
    layer = attention_layer(family, attention_dropout=0.25)
    layer.eval()
    assert_patch_keeps(layer, call, by_steps=1)
    plain = call(layer)["weights"].numpy()
    layer.train()
    nd.patch(layer)
    dropped = call(layer)["weights"].numpy()
    assert 0.2 < (dropped[plain > 1e-12] == 0).mean() < 0.3
    assert_close(paddle.to_tensor(dropped), (dropped != 0) * plain / 0.75)


@with_a_function
def test_sequence_parallel_flattens_the_tokens(family):
    layer = attention_layer(family)
    layer.sequence_parallel, layer.seq_length, layer.config.seq_length = True, LENGTH, LENGTH
    run = functools.partial(call, shape=(BATCH * LENGTH, 64))
    assert_patch_keeps(layer, run, by_steps=1)
    assert run(layer)["output"].shape == [BATCH * LENGTH, 64]


@with_a_function
@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputing_the_core_attention(family, reentrant):
    layer = attention_layer(family, recompute_granularity="core_attn", recompute_use_reentrant=reentrant)
    layer.enable_recompute = layer.layerwise_recompute = True
    assert_patch_keeps(layer, call, by_steps=2)


@every_family
def test_copies_stay_patched_and_other_models_stay_stock(family):
    layer, other = attention_layer(family), attention_layer(family)
    module = dict(vars(sys.modules[type(layer).__module__]))
    nd.patch(layer)
    stock = StockRun(other, lambda layer: call(layer)["output"])
    assert calls_of("masked_softmax") == 0

    for count, twin in enumerate([layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))], start=1):
        stock.assert_matches(call(twin)["output"])
        patch = nd.patch(twin)
        assert {it.already_patched for it in patch.patched} == {True}
        patch.undo()
        call(twin)
        assert calls_of("attention.matmul") == 2 * count
    assert vars(sys.modules[type(layer).__module__]) == module


@every_family
@pytest.mark.parametrize("call", ["unmasked", "padded", "cached", "prefix"])
def test_flash_attention_matches_the_plain_model(family, call):
    assert_flash_matches_dense(small_model(family, use_flash_attention=True), small_model(family), call)


@pytest.mark.parametrize("family", ["Llama", "Qwen2", "Qwen2Moe"])
def test_flash_attention_over_packed_documents(family):
    assert_flash_matches_dense(small_model(family, use_flash_attention=True), small_model(family), "packed")


def test_a_second_bound_for_each_key_is_not_taken_for_a_second_head():
    flash, plain = (attention_layer("Llama", use_flash_attention=it) for it in (True, False))
    x, positions = random_tensor([BATCH, LENGTH, 64]), paddle.arange(LENGTH)
    bounds = paddle.stack([positions + 2, positions + 4], axis=1).clip(max=LENGTH).astype("int32")
    behind = positions.unsqueeze(1) - positions
    hidden = (behind < 0) | (behind == 2) | (behind == 3)
    mask = (-1e9 * hidden.astype("float32")).expand([BATCH, 1, -1, -1])
    inputs = {"position_ids": positions.expand([BATCH, -1])}
    stock = StockRun(plain, lambda it: it(x.astype(it.o_proj.weight.dtype), attention_mask=mask, **inputs))
    nd.patch(flash)
    stock.assert_matches(flash(x, attn_mask_startend_row_indices=bounds.expand([BATCH, 1, -1, -1]), **inputs))


def test_patching_again_keeps_the_padding_of_a_model_that_was_switched_to_flash_attention():
    model = small_model("Llama")
    nd.patch(model)
    model.config.use_flash_attention = True
    assert_flash_matches_dense(model, small_model("Llama"), "cached")


def test_flash_attention_with_alibi():
    flash, plain = (small_model("Llama", alibi=True, use_flash_attention=it) for it in (True, False))
    assert_flash_matches_dense(flash, plain, "padded")


def test_a_vendors_flash_kernel_is_left_to_the_stock_code(monkeypatch):
    monkeypatch.setattr(paddlenlp_attention, "_VENDORS_WITH_FLASH", {"npu"})
    monkeypatch.setattr(llama.fusion_ops, "fusion_flash_attention", lambda *arguments, **options: 1 / 0)
    layer = attention_layer("Llama", use_flash_attention=True)
    nd.patch(layer)
    with pytest.raises(ZeroDivisionError):
        call(layer)


@every_family
def test_the_trial_draws_no_random_number(family):
    layer = attention_layer(family, attention_dropout=0.125)
    nd.patch(layer)
    first, second = ((paddle.seed(3), call(layer)["output"].tolist())[1] for _ in range(2))
    assert first == second


def in_another_release(function, **names):
    return types.FunctionType(function.__code__, function.__globals__ | names, None, function.__defaults__)


@pytest.mark.parametrize(
    ("family", "name", "change"),
    [
        ("Gemma", "scaled_dot_product_attention", lambda it: in_another_release(it, math=Proxy(math, sqrt=float))),
        ("Mistral", "repeat_kv", lambda it: in_another_release(repeat_kv, __name__=it.__module__)),
    ],
)
def test_a_function_that_computes_something_else_runs_with_one_warning(family, name, change, monkeypatch):
    layer = attention_layer(family)
    module = sys.modules[type(layer).__module__]
    monkeypatch.setattr(module, name, change(getattr(module, name)))
    stock = StockRun(layer, call)
    nd.patch(layer)
    with pytest.warns(nd.DispatchWarning, match=f"{name} runs its stock code, because on a trial input") as caught:
        results = [call(layer) for _ in range(2)]
    assert [it.category for it in caught].count(nd.DispatchWarning) == 1
    stock.assert_matches(results[1])


def repeat_kv(hidden_states, n_rep):
    return hidden_states.tile([1, n_rep, 1, 1])


def test_a_function_with_a_parameter_that_we_do_not_know_runs_as_it_is():
    def scaled_dot_product_attention(
        query_states, config, key_states, value_states, mask, weights, *, gain=2, **options
    ):
        return stock(gain * query_states, config, key_states, value_states, mask, weights, **options)

    layer, function = attention_layer("Llama"), scaled_dot_product_attention
    stock = layer.attn_func
    layer.attn_func = types.FunctionType(function.__code__, stock.__globals__, None, None, function.__closure__)
    layer.attn_func.__kwdefaults__ = function.__kwdefaults__
    with pytest.warns(nd.DispatchWarning, match="takes other arguments"):
        assert_patch_keeps(layer, call, by_steps=1)


def test_context_parallel_is_left_to_the_stock_code():
    layer = attention_layer("Llama", alibi=True)  # rotary embeddings would ask for the other ranks
    layer.config.context_parallel_degree = 2
    nd.patch(layer)
    with pytest.raises(ValueError, match="Context parallel requires"):
        call(layer)


def test_chatglm_with_flash_attention_gives_the_results_without_it():
    def build(**options):
        paddle.seed(0)
        sizes = {"hidden_size": 32, "ffn_hidden_size": 32, "num_attention_heads": 4, "kv_channels": 8}
        config = transformers.ChatGLMv2Config(num_hidden_layers=LAYERS, padded_vocab_size=96, **sizes, **options)
        return transformers.ChatGLMv2Model(config)

    def run(model):
        return model(token_ids(), attention_mask=left_padding(), return_dict=True).last_hidden_state[5:]

    stock, flash = StockRun(build(), run), build(use_flash_attention=True)
    nd.patch(flash)
    stock.assert_matches(run(flash))
    assert calls_of("attention") == LAYERS


class OneRankReshard(paddle.nn.Layer):
    def forward(self, x, split_axis, concat_axis):
        return x


def test_resharding_is_left_to_the_stock_code():
    layer = attention_layer("Llama")
    layer.reshard_layer, layer.seq_length, layer.config.sep_parallel_degree = OneRankReshard(), LENGTH, 1
    assert_patch_keeps(layer, call)


@pytest.mark.parametrize(("family", "name"), [("Llama", "attn_func"), ("Gemma", "scaled_dot_product_attention")])
def test_an_attention_function_of_the_users_still_runs(family, name, monkeypatch):
    layer = attention_layer(family)
    owner = layer if name == "attn_func" else sys.modules[type(layer).__module__]
    stock = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda query, *arguments, **options: stock(2 * query, *arguments, **options))
    assert_patch_keeps(layer, call)


def test_a_device_where_stock_is_faster_is_left_alone(monkeypatch):
    moved_there_later = attention_layer("Llama")
    nd.patch(moved_there_later)
    monkeypatch.setattr(devices, "FASTER_IN_STOCK", {"cpu"})
    call(moved_there_later)
    assert calls_of("masked_softmax") == 0
    skipped = nd.patch(small_model("Llama")).skipped
    assert ["on cpu stock should be faster" in it.reason for it in skipped] == [True] * LAYERS


class Output(paddle.nn.Layer):
    def __init__(self, attention):
        super().__init__()
        self.attention = attention

    def forward(self, x, position_ids, mask):
        return self.attention(x, position_ids=position_ids, attention_mask=mask, use_cache=True)[0]


@pytest.mark.parametrize("family", ["Gemma", "Mistral"])
@pytest.mark.parametrize("full_graph", [True, False], ids=["ast", "sot"])
def test_to_static(family, full_graph):
    def run(model):
        return model(
            random_tensor([BATCH, LENGTH, 64]), token_ids() % LENGTH, random_tensor([BATCH, 1, LENGTH, LENGTH])
        )

    model = Output(attention_layer(family))
    stock = StockRun(model, run)
    nd.patch(model)
    stock.assert_matches(run(paddle.jit.to_static(model, full_graph=full_graph)))
    assert calls_of("attention") == (0 if full_graph else 1)
