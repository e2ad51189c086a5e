"""Compare a patched model that is set to flash attention with the stock plain one, given the same mask densely."""

import functools

import numpy as np
import paddle

import normdispatch as nd
from models.accuracy import StockRun
from models.language_models import BATCH, LAYERS, LENGTH, calls_of, decode, left_padding, logits_and_gradients

# Each row packs two documents, and each key has the position at which its document ends.
_ENDS = np.array([[first] * first + [LENGTH] * (LENGTH - first) for first in (5, 1, 9)], "int32")


def _packed_sparsely(model):
    ends = paddle.to_tensor(_ENDS).reshape([BATCH, 1, LENGTH])
    is_formers = type(model).__module__.startswith("paddleformers")
    return logits_and_gradients(model, attn_mask_startend_row_indices=ends.unsqueeze(-1) if is_formers else ends)


def _packed_densely(model):
    visible = np.tril(_ENDS[:, :, None] == _ENDS[:, None, :])
    return logits_and_gradients(model, attention_mask=paddle.to_tensor(visible[:, None]))


def _with_a_visible_prefix(model):
    visible = np.tri(LENGTH, dtype=bool) | (np.arange(LENGTH) < 4)
    return logits_and_gradients(model, attention_mask=paddle.to_tensor(np.tile(visible, [BATCH, 1, 1, 1])))


_padded = functools.partial(logits_and_gradients, attention_mask=left_padding())

# For each call: how the flash model runs, how the plain one does, and how often each layer attends.
CALLS = {
    "unmasked": (logits_and_gradients, logits_and_gradients, 1),
    "padded": (_padded, _padded, 1),
    "cached": (decode, decode, 3),
    "prefix": (_with_a_visible_prefix, _with_a_visible_prefix, 1),
    "packed": (_packed_sparsely, _packed_densely, 1),
}


def assert_flash_matches_dense(flash, plain, call):
    run_flash, run_plain, count = CALLS[call]

    def seeded(run, model):
        paddle.seed(1)
        return run(model)

    stock = StockRun(plain, functools.partial(seeded, run_plain))
    nd.patch(flash)
    nd.reset_stats()
    results = seeded(run_flash, flash)
    assert calls_of("attention") == count * LAYERS
    assert not nd.stats().fallbacks
    stock.assert_matches(results)
    return results
