"""What a child process does with a small Llama on a plug-in device. Each function asserts against the CPU."""

import numpy as np
import paddle

import normdispatch as nd
from models.accuracy import StockRun
from models.language_models import LAYERS, calls_of, left_padding, token_ids
from models.nlp_families import small_model

STEPS = 5


def llama_on(device):
    """The same weights everywhere, whatever the device's own random numbers are."""
    paddle.set_device("cpu")
    weights = {name: it.numpy() for name, it in small_model("Llama").state_dict().items()}
    paddle.set_device(device)
    model = small_model("Llama")
    model.set_state_dict(weights)
    return model


@paddle.no_grad()
def generate(model):
    """Greedy tokens, from a padded batch and with a cache."""
    ids, cache, length, tokens = token_ids(), None, token_ids().shape[1], []
    for stop in range(length, length + STEPS):
        positions = paddle.to_tensor([list(range(stop - ids.shape[1], stop))] * ids.shape[0])
        logits, cache = model(ids, positions, left_padding(stop), use_cache=True, past_key_values=cache)[:2]
        assert str(logits.place) == str(ids.place)
        tokens.append(logits.numpy()[:, -1].argmax(-1).tolist())
        ids = paddle.to_tensor([[token] for token in tokens[-1]])
    return tokens


def train(model, frozen_norms):
    for name, parameter in model.named_parameters():
        parameter.stop_gradient = frozen_norms and "norm" in name
    optimizer = paddle.optimizer.SGD(0.2, parameters=model.parameters())
    losses = []
    for _ in range(STEPS):
        loss = model(token_ids(), labels=token_ids())[0]
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(loss.numpy())
    return paddle.to_tensor(np.array(losses), place="cpu")


def training_on_the_cpu(frozen_norms):
    return StockRun(llama_on("cpu"), lambda model: train(model, frozen_norms))


def stock_outcome(device):
    expected = generate(llama_on("cpu"))
    try:
        return "the CPU's tokens" if generate(llama_on(device)) == expected else "other tokens"
    except (RuntimeError, ValueError, OSError) as error:
        return f"{type(error).__name__}: {error}"


def patched_on(device):
    model = llama_on(device)
    assert nd.patch(model).notes == ()
    nd.reset_stats()
    return model


def attentions(backward=False):
    return calls_of("attention", backward) + calls_of("attention.matmul", backward) / 2


def assert_patched_matches_the_cpu(device):
    assert generate(llama_on("cpu")) == generate(patched_on(device))
    assert attentions() == LAYERS * STEPS
    for frozen_norms in (False, True):
        stock, losses = training_on_the_cpu(frozen_norms), train(patched_on(device), frozen_norms)
        assert attentions(backward=True) == LAYERS * STEPS
        assert losses.numpy()[-1] < 0.9 * losses.numpy()[0]
        stock.assert_matches(losses)
    print("patched: the CPU's tokens and losses", nd.stats(), sep="\n")
