import copy

import numpy as np
import paddle
import pytest
from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM

import normdispatch as nd
from models.accuracy import StockRun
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
    return {name: parameter for name, parameter in model.named_parameters() if "norm" in name}


def train(model, frozen_norms):
    for weight in norm_weights(model).values():
        weight.stop_gradient = frozen_norms
    optimizer = paddle.optimizer.AdamW(2e-3, parameters=model.parameters())
    ids, losses = token_ids(), []
    for _ in range(STEPS):
        loss = model(ids[:, :-1], labels=ids[:, 1:])[0]
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(loss.detach())
    return {"losses": paddle.stack(losses), **norm_weights(model)}


def expected_calls(layers):
    return {("rms_norm", "cpu"): STEPS * (2 * layers + 1), ("attention", "cpu"): STEPS * layers}


@pytest.mark.parametrize("recompute", [None, "reentrant", "non-reentrant"])
@pytest.mark.parametrize("frozen_norms", [False, True], ids=["full", "frozen-norms"])
def test_training_gives_the_stock_losses(frozen_norms, recompute):
    model = small_llama(recompute_use_reentrant=recompute == "reentrant")
    if recompute:
        model.recompute_enable()
    stock = StockRun(model, lambda model: train(model, frozen_norms))
    nd.patch(model)
    nd.reset_stats()
    with nd.use_backends("cpu", "composed"):
        results = train(model, frozen_norms)

    stock.assert_matches(results)
    assert results["losses"][-1] < results["losses"][0] / 2
    assert [bool((weight == 1).all()) for weight in norm_weights(model).values()] == [frozen_norms] * NORMS
    assert nd.stats().calls == expected_calls(2 * LAYERS if recompute else LAYERS)
    assert nd.stats().backward_calls == expected_calls(LAYERS)


class Logits(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.llama = small_llama()
        self.eval()

    def forward(self, input_ids):
        return self.llama(input_ids)[0]


def logits(model):
    return model(token_ids())


@pytest.mark.parametrize("full_graph", [True, False], ids=["ast", "sot"])
def test_to_static_gives_the_stock_logits(full_graph):
    model = Logits()
    stock = StockRun(model, logits)
    assert len(nd.patch(model).patched) == PATCHED
    # SOT cannot trace PaddleNLP's output head, patched or not.
    paddle.jit.to_static(model if full_graph else model.llama.llama, full_graph=full_graph)
    stock.assert_matches(logits(model))


def test_a_saved_model_runs_without_normdispatch(tmp_path):
    model = Logits()
    stock = StockRun(model, logits)
    assert len(nd.patch(model).patched) == PATCHED
    paddle.jit.save(model, str(tmp_path / "llama"), input_spec=[paddle.static.InputSpec([4, 16], "int64")])
    stock.assert_matches(run_without_normdispatch(tmp_path / "llama", token_ids()))


def test_a_deep_copy_stays_patched():
    model = Logits()
    stock = StockRun(model, logits)
    nd.patch(model)
    twin = copy.deepcopy(model)
    assert [layer.already_patched for layer in nd.patch(twin).patched] == [True] * PATCHED
    stock.assert_matches(logits(twin))
