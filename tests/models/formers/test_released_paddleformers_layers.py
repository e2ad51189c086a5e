"""The patched layers of PaddleFormers that 0.2.0 pickled. Each is stored under the end of its class's full name."""

import functools
import sys
from unittest import mock

import paddle
import pytest
from paddleformers.nn.pp_model import RMSNormPipe, parse_args

from models.library_source import load_from_source
from released.patched import Case, assert_rounds_as_a_new_patch, assert_still_patched
from released.stored import TOKENS, load_json, load_pickle, wave

VOCABULARY, IGNORED = 16, -100
NORMS, LOSSES = (list(load_json(f"0.2.0/paddleformers_{kind}_results")) for kind in ("norms", "losses"))


@pytest.fixture(autouse=True)
def importable_deepseek(monkeypatch):
    """Its module imports the compiled ops of expert parallelism, which a dense model never calls."""
    monkeypatch.setitem(sys.modules, "paddleformers.transformers.fused_a2a", mock.Mock())


@functools.cache
def lend(path):
    """These modules import packages that exist only for GPUs."""
    if path.startswith("paddleformers.transformers.qwen3_next."):
        return load_from_source(path, "Qwen3NextRMSNorm", RMSNormPipe=RMSNormPipe, parse_args=parse_args)
    return load_from_source(path) if path.startswith("paddleformers.cli.") else None


def load(kind, name):
    return load_pickle(f"0.2.0/paddleformers_{kind}", lend)[name]


def call_norm(layer, x):
    name = type(layer).__name__
    if name.endswith("Gated"):
        return layer(x, gate=wave(*x.shape, phase=1).astype(x.dtype))
    return layer((x, paddle.ones([2, 8])) if name.endswith("Pipe") else x)


def norm_case(name):
    return Case(lambda layer: call_norm(layer, wave(2, 8)), {"rms_norm": 1}, stock_runs="deepseek" not in name)


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_is_still_patched(name):
    assert_still_patched("0.2.0/paddleformers_norms", name, load("norms", name), norm_case(name))


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_keeps_its_rounding(name):
    layer = load("norms", name)
    assert_rounds_as_a_new_patch(layer, call_norm, "fuse_rms_norm" if hasattr(layer, "config") else None)


def loss_of(layer, logits, has_labels=True):
    labels = [[token if has_labels and token > 2 else IGNORED for token in row] for row in TOKENS]
    ahead = layer.config.get("num_nextn_predict_layers", 0)
    logits = logits[:, : 6 - ahead]
    losses = layer(logits, paddle.to_tensor(labels), mtp_logits=[2 * logits] * ahead)
    return losses[0] if isinstance(losses, tuple) else losses


LOSS = Case(lambda layer: loss_of(layer, wave(2, 6, VOCABULARY)), {})


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_is_still_patched(name):
    assert_still_patched("0.2.0/paddleformers_losses", name, load("losses", name), LOSS)


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_still_takes_a_batch_without_labels(name):
    logits = wave(2, 6, VOCABULARY).detach()
    logits.stop_gradient = False
    loss = loss_of(load("losses", name), logits, has_labels=False)
    loss.backward()
    assert float(loss) == 0
    assert not logits.grad.numpy().any()


def hidden_states(model):
    return model(paddle.to_tensor(TOKENS[:1]))[0]


# The guarded product is that of the rotary layer.
LLAMA = Case(hidden_states, {"rms_norm": 3, "attention": 1, "attention.matmul": 1}, is_model=True)
MODELS = {
    # Only its parent can tell an eager layer that the weights are dropped, and that release patched no parent.
    "Llama": LLAMA._replace(calls={"rms_norm": 3, "attention.matmul": 3, "masked_softmax": 1}),
    "Llama with sdpa": LLAMA._replace(stock_runs=False),
    "Llama with flashmask": LLAMA._replace(stock_runs=False),
    # Its attention layer holds the function that it bound when it was built.
    "DeepseekV3": LLAMA._replace(calls=LLAMA.calls | {"rms_norm": 5}),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_is_still_patched(name):
    assert_still_patched("0.2.0/paddleformers_models", name, load("models", name), MODELS[name])
