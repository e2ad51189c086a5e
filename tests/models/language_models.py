"""Compare a small patched language model with its stock self."""

import numpy as np
import paddle

import normdispatch as nd
from models.accuracy import StockRun

LAYERS, VOCABULARY, BATCH, LENGTH, IGNORED = 2, 96, 3, 12, -100
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32,
    "rope_theta": 10.0,  # where so few positions barely rotate, the gradient of a key's bias cancels to rounding noise
}


def token_ids(length=LENGTH):
    return paddle.to_tensor(np.random.default_rng(0).integers(3, VOCABULARY, [BATCH, length]))


def left_padding(length=LENGTH):
    return paddle.to_tensor((np.arange(length) >= np.array([[0], [2], [5]])).astype("int64"))


def calls_of(op, backward=False):
    stats = nd.stats()
    return sum(count for (name, _), count in (stats.backward_calls if backward else stats.calls).items() if name == op)


def gradients(layer, loss):
    for parameter in layer.parameters():
        parameter.clear_gradient(set_to_zero=False)
    loss.backward()
    return {name: it.grad.clone() for name, it in layer.named_parameters() if it.grad is not None}


def logits_and_gradients(model, **inputs):
    """Every position counts, the padded ones too."""
    logits = model(token_ids(), return_dict=True, **inputs).logits
    return {"logits": logits, **gradients(model, paddle.nn.functional.cross_entropy(logits, token_ids().roll(-1, 1)))}


def decode(model):
    """A padded prompt, then three tokens at once and one alone, against the cache."""
    ids, cache, logits = token_ids(), None, {}
    for start, stop in ((0, 8), (8, 11), (11, 12)):
        with paddle.no_grad():
            result = model(
                ids[:, start:stop].clone(),
                attention_mask=left_padding(stop),
                position_ids=paddle.arange(start, stop).expand([BATCH, -1]),
                past_key_values=cache,
                use_cache=True,
                return_dict=True,
            )
        logits[stop], cache = result.logits, result.past_key_values
    return logits


def assert_patch_keeps(model, run, *, fused=0, by_steps=0):
    """The named tensors of `run(model)` must stay as accurate, and our attention must have run this often."""

    def seeded(model):
        paddle.seed(1)
        return run(model)

    stock = StockRun(model, seeded)
    patch = nd.patch(model)
    assert patch.skipped == ()
    nd.reset_stats()
    actual = seeded(model)
    patch.undo()

    assert (calls_of("attention"), calls_of("masked_softmax")) == (fused, by_steps)
    assert calls_of("attention.matmul") >= 2 * by_steps  # Other layers have guarded products too.
    assert not nd.stats().fallbacks
    stock.assert_matches(actual)
    return patch


def assert_zero_with_zero_gradients(model, loss):
    assert isinstance(loss, paddle.Tensor)
    assert float(loss) == 0
    found = gradients(model, loss)
    assert found.keys() == {name for name, it in model.named_parameters() if not it.stop_gradient}
    assert [name for name, gradient in found.items() if gradient.numpy().any()] == []
