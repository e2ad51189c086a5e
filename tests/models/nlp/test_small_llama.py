import copy

import numpy as np
import paddle
import pytest
from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM

import normdispatch as nd
from models.comparing import assert_close
from models.saving import run_without_normdispatch

LAYERS, VOCABULARY, STEPS = 2, 96, 30
NORMS = 2 * LAYERS + 1
PATCHED = NORMS + LAYERS


def small_llama(**options):
    paddle.seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=LAYERS,
        num_attention_heads=4,
        max_position_embeddings=32,
        use_cache=False,
        **options,
    )
    return LlamaForCausalLM(config)


def token_ids():
    return paddle.to_tensor(np.random.default_rng(0).integers(3, VOCABULARY, [4, 16]))


def norm_weights(model):
    return [parameter for name, parameter in model.named_parameters() if "norm" in name]


def train(model, frozen_norms):
    for weight in norm_weights(model):
        weight.stop_gradient = frozen_norms
    optimizer = paddle.optimizer.AdamW(2e-3, parameters=model.parameters())
    ids, losses = token_ids(), []
    for _ in range(STEPS):
        loss = model(ids[:, :-1], labels=ids[:, 1:])[0]
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))
    return paddle.to_tensor(losses)


def expected_calls(layers):
    return {
        ("rms_norm", "cpu"): STEPS * (2 * layers + 1),
        ("masked_softmax", "cpu"): STEPS * layers,
        ("attention.matmul", "composed"): STEPS * 2 * layers,
    }


@pytest.mark.parametrize("recompute", [None, "reentrant", "non-reentrant"])
@pytest.mark.parametrize("frozen_norms", [False, True], ids=["full", "frozen-norms"])
def test_training_gives_the_stock_losses(frozen_norms, recompute):
    stock, model = (small_llama(recompute_use_reentrant=recompute == "reentrant") for _ in range(2))
    if recompute:
        stock.recompute_enable()
        model.recompute_enable()
    nd.patch(model)
    nd.reset_stats()
    with nd.use_backends("cpu", "composed"):
        losses = train(model, frozen_norms)

    assert_close(losses, train(stock, frozen_norms))
    assert losses[-1] < losses[0] / 2
    for ours, theirs in zip(norm_weights(model), norm_weights(stock), strict=True):
        assert_close(ours, theirs)
        assert bool((ours == 1).all()) == frozen_norms
    assert nd.stats().calls == expected_calls(2 * LAYERS if recompute else LAYERS)
    assert nd.stats().backward_calls == expected_calls(LAYERS)


class Logits(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.llama = small_llama()
        self.eval()

    def forward(self, input_ids):
        return self.llama(input_ids)[0]


@pytest.mark.parametrize("full_graph", [True, False], ids=["ast", "sot"])
def test_to_static_gives_the_stock_logits(full_graph):
    model = Logits()
    expected = model(token_ids())
    assert len(nd.patch(model).patched) == PATCHED
    # SOT cannot trace PaddleNLP's output head, patched or not.
    paddle.jit.to_static(model if full_graph else model.llama.llama, full_graph=full_graph)
    assert_close(model(token_ids()), expected)


def test_a_saved_model_runs_without_normdispatch(tmp_path):
    model = Logits()
    expected = model(token_ids())
    assert len(nd.patch(model).patched) == PATCHED
    paddle.jit.save(model, str(tmp_path / "llama"), input_spec=[paddle.static.InputSpec([4, 16], "int64")])
    assert_close(run_without_normdispatch(tmp_path / "llama", token_ids()), expected)


def test_a_deep_copy_stays_patched():
    model = Logits()
    nd.patch(model)
    twin = copy.deepcopy(model)
    assert [layer.already_patched for layer in nd.patch(twin).patched] == [True] * PATCHED
    assert_close(twin(token_ids()), model(token_ids()))
