"""The patched layers of PaddleNLP that 0.2.0 pickled. Each is stored under the end of its class's full name."""

import functools
from unittest import mock

import numpy as np
import paddle
import pytest
from paddlenlp.transformers.model_outputs import BaseModelOutputWithPast

import models.nlp_families  # noqa: F401  (It mends the expert routers.)
from models.library_source import load_from_source
from released.patched import Case, assert_rounds_as_a_new_patch, assert_still_patched
from released.stored import TOKENS, load_json, load_pickle, wave

VOCABULARY, IGNORED = 16, -100
NORMS, LOSSES = (list(load_json(f"0.2.0/paddlenlp_{kind}_results")) for kind in ("norms", "losses"))


@functools.cache
def lend(path):
    """These modules import fused ops that Paddle 3.3 has dropped."""
    return load_from_source(path) if path.startswith("paddlenlp.experimental.") else None


def load(kind, name):
    return load_pickle(f"0.2.0/paddlenlp_{kind}", lend)[name]


def call_norm(layer, x):
    name = type(layer).__name__
    if name.endswith("Pipe"):
        return layer((x, paddle.ones([2, 8])))
    return layer(x.reshape([-1, 8, 2]) if name.startswith("SqueezeBert") else x)


def norm_case(name):
    op = "layer_norm" if name.startswith(("deberta", "squeezebert")) else "rms_norm"
    # The experimental classes normalise from axis 1, which only a third axis tells from the last.
    is_experimental = name.startswith("experimental")
    shape = (2, 2, 4) if is_experimental else (2, 8)
    return Case(lambda layer: call_norm(layer, wave(*shape)), {op: 1}, stock_runs=not is_experimental)


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_is_still_patched(name):
    assert_still_patched("0.2.0/paddlenlp_norms", name, load("norms", name), norm_case(name))


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_keeps_its_rounding(name):
    layer = load("norms", name)
    assert_rounds_as_a_new_patch(layer, call_norm, "use_fused_rms_norm" if hasattr(layer, "config") else None)


def test_t5s_norm_keeps_its_rounding_inside_auto_cast():
    def call(layer, x):
        with paddle.amp.auto_cast():
            return layer(x)

    assert_rounds_as_a_new_patch(load("norms", "t5.modeling.T5LayerNorm"), call)


def loss_of(layer, logits, has_labels=True):
    name, tokens = type(layer).__name__, paddle.to_tensor(TOKENS)
    counts = (tokens > 2) & paddle.full(tokens.shape, has_labels, "bool")
    labels, weights = paddle.where(counts, tokens, paddle.full_like(tokens, IGNORED)), counts.astype("float32")
    replaced, visible = counts.astype("int64"), paddle.ones_like(counts)
    if name.startswith("GLM"):
        return layer(
            tokens, attention_mask=paddle.ones([2, 1, 6, 6]).astype("float32"), labels=tokens, loss_mask=weights
        )[0]
    if name.startswith("Yuan"):
        # Yuan's own body raises on Paddle 3.3, so the pickle has an empty layer in its place.
        body = mock.patch.object(layer.yuan, "forward", return_value=BaseModelOutputWithPast(logits[..., :8]))
        with body, mock.patch.object(layer, "get_loss_mask", return_value=weights.reshape([-1])):
            return layer(tokens, labels=tokens).loss
    if name.startswith("ErnieHealth"):
        return layer(logits, labels, wave(2, 6), wave(2, 6, 3), wave(2, 4), replaced, visible)[0]
    if name.startswith(("Electra", "ConvBert")):
        return layer(logits, wave(2, 6), labels, replaced, visible)
    return layer(logits, labels)


def loss_case(name):
    divides = name.startswith(("chatglm_v2", "gpt.modeling.", "yuan", "electra", "convbert"))
    calls = (
        {"attention.matmul": 2, "layer_norm": 3} if name.startswith("glm") else {} if divides else {"masked_mean": 1}
    )
    return Case(lambda layer: loss_of(layer, wave(2, 6, VOCABULARY)), calls, is_model=name.startswith("glm"))


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_is_still_patched(name):
    assert_still_patched("0.2.0/paddlenlp_losses", name, load("losses", name), loss_case(name))


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_still_takes_a_batch_without_labels(name):
    layer, logits = load("losses", name), wave(2, 6, VOCABULARY).detach()
    logits.stop_gradient = False
    loss = loss_of(layer, logits, has_labels=False)
    # A discriminator has a loss of its own, which needs no labels.
    assert np.isfinite(float(loss)) if name.startswith(("electra", "convbert")) else float(loss) == 0
    if not name.startswith("glm"):
        loss.backward()
        assert not logits.grad.numpy().any()


def with_a_visible_prefix(model):
    """Under flash attention a stock model takes this mask for a causal one, and drops it."""
    visible = np.tri(6, dtype=bool) | (np.arange(6) < 3)
    return model(paddle.to_tensor(TOKENS[:1]), attention_mask=paddle.to_tensor(visible[None, None]))[0]


DECODER = Case(with_a_visible_prefix, {"rms_norm": 3, "attention": 1}, is_model=True)
MODELS = {
    **dict.fromkeys(["Llama", "Mistral"], DECODER),
    **{
        f"{family} with flash": DECODER._replace(stock_runs=False)
        for family in ("Gemma", "Llama", "Mistral", "Mixtral", "Qwen2", "Qwen2Moe")
    },
    "Bert": Case(
        lambda model: model(paddle.to_tensor(TOKENS[:1]))[0], {"layer_norm": 3, "attention": 1}, is_model=True
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_is_still_patched(name):
    assert_still_patched("0.2.0/paddlenlp_models", name, load("models", name), MODELS[name])
