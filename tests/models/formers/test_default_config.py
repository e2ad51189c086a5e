import numpy as np
import paddle
import pytest
from paddleformers.transformers import LlamaConfig, LlamaForCausalLM

import normdispatch as nd
from models.accuracy import StockRun
from models.language_models import calls_of, gradients


def small_llama():
    paddle.seed(0)
    config = LlamaConfig(
        vocab_size=96, hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=4
    )
    return LlamaForCausalLM(config)


def logits_and_gradients(model):
    ids = paddle.to_tensor(np.random.default_rng(0).integers(3, 96, [2, 9]))
    logits = model(ids[:, :-1], return_dict=True).logits
    return {"logits": logits, **gradients(model, paddle.nn.functional.cross_entropy(logits, ids[:, 1:]))}


def test_the_default_config_runs_on_a_cpu_only_when_patched():
    model, unfused = small_llama(), small_llama()
    unfused.config.fuse_rms_norm = False
    with pytest.raises(RuntimeError, match="fused_rms_norm_ext"):
        logits_and_gradients(model)

    assert (
        len(nd.patch(model).patched) == 11
    )  # five norms, two attention layers and their parents, the rotary layer, the loss
    nd.reset_stats()
    StockRun(unfused, logits_and_gradients).assert_matches(logits_and_gradients(model))
    expected = {("rms_norm", "cpu"): 5, ("attention", "cpu"): 2}
    assert nd.stats().backward_calls == expected
    # The rotary layer has one batched product, of frequencies and positions, and neither has a gradient.
    assert calls_of("attention.matmul") == 1
    assert {key: count for key, count in nd.stats().calls.items() if key[0] != "attention.matmul"} == expected
