"""A key that no query can see is never used, whichever options hide it."""

import numpy as np
import paddle
import pytest

import normdispatch as nd
from normdispatch.ops.attention import extra_steps
from support.attention import on_path, reference
from support.tensors import assert_close, normal, tensor

KEYS = 70
COLUMNS = np.arange(KEYS)


def hiding(name, queries):
    """Options, and where they let each query see each key."""
    rows = np.arange(queries)[:, None]
    level, holes = rows + KEYS - queries, (COLUMNS % 3 != 1)[None]
    causal, window = level >= COLUMNS, np.abs(level - COLUMNS) < 4
    # The last key is left only to queries that `causal` hides it from.
    early = (rows < queries - 1) | (COLUMNS < KEYS - 1)
    by_head = np.stack([holes, holes, ~holes, holes | early])[None] if queries == 1 else holes & (rows >= 0)
    ends = np.where(holes[0], queries, 0)
    ends[-1] = queries - 1
    outside = (rows >= ~holes) & ((rows < 1) | (rows >= queries - ends))

    def added(keep):
        return tensor(np.where(keep, 0, -np.inf).reshape(1, -1, *keep.shape[-2:]))

    def indices(*bounds):
        return paddle.to_tensor(np.stack(bounds, -1)[None, None].astype("int32"))

    return {
        "window": ({"window": 4}, window),
        "causal_window": ({"window": 4, "causal": True, "softcap": 1e9}, window & causal),
        "padding": ({"padding_mask": tensor(holes)}, holes),
        "infinite": ({"mask": added(by_head)}, by_head),
        "infinite_and_window": ({"mask": added(holes), "window": 4}, holes & window),
        "infinite_and_causal": ({"mask": added(early), "causal": True}, early & causal),
        "bool_and_causal": ({"mask": paddle.to_tensor(early[None, None]), "causal": True}, early & causal),
        "ranges_and_causal": ({"startend_row_indices": indices(ends), "causal": True}, (rows < ends) & causal),
        "two_ranges": ({"startend_row_indices": indices(0 * ends, ~holes[0], 0 * ends + 1, queries - ends)}, outside),
    }[name]


NAMES = ["window", "causal_window", "padding", "infinite", "infinite_and_window", "infinite_and_causal"]
NAMES += ["bool_and_causal", "ranges_and_causal", "two_ranges"]


def check(name, queries, **more):
    options, keep = hiding(name, queries)
    keep = np.broadcast_to(keep, (1, 4, queries, KEYS))
    unseen = ~keep.reshape(2, -1, KEYS).any(1).T[None, :, :, None]
    assert unseen.any()
    query, key, value = normal(1, queries, 4, 8), normal(1, KEYS, 2, 8, seed=1), normal(1, KEYS, 2, 8, seed=2)
    grad, garbage = normal(*query.shape, seed=3), np.resize([np.nan, np.inf, -np.inf, 3e38, 3e38], (1, KEYS, 1, 1))
    y, weights, gradients = reference(query, key, value, 0, keep, 8**-0.5, grad)
    arrays = {"query": query, "key": np.where(unseen, garbage, key), "value": np.where(unseen, garbage, value)}
    for trainable in False, True:
        inputs = {name: tensor(array, trainable=trainable) for name, array in arrays.items()}
        output = nd.attention(**inputs, **options, **more)
        if more:
            output, applied = output
            assert_close(applied, weights)
        assert_close(output, y)
    output.backward(tensor(grad))
    for operand, given in inputs.items():
        assert_close(given.grad, gradients[operand])
    assert not nd.stats().fallbacks


@pytest.mark.parametrize("queries", [1, 5])
@pytest.mark.parametrize("name", NAMES)
def test_on_every_path(name, queries, attention_path, monkeypatch):
    if attention_path == "blocks":
        monkeypatch.setattr(extra_steps, "FLAGS_PER_BLOCK", 2 * KEYS)
    check(name, queries)


@pytest.mark.parametrize("name", NAMES)
def test_with_the_weights(name):
    with on_path("steps"):
        check(name, 5, return_weights=True)


def test_without_any_kernel():
    with nd.use_backends("composed"):
        check("ranges_and_causal", 5)


@pytest.mark.parametrize("is_dense", [False, True])
def test_in_a_traced_graph_of_unknown_lengths(is_dense):
    def attend(query, key, value, mask):
        return nd.attention(query, key, value, mask if is_dense else None, causal=True, window=2)

    specs = [paddle.static.InputSpec([1, None, 1, 1])] * 3 + [paddle.static.InputSpec([1, 1, None, None])]
    traced = paddle.jit.to_static(attend, input_spec=specs, full_graph=True)
    operands = (tensor(np.reshape(it, (1, -1, 1, 1))) for it in ([1], [0, 0, 0], [np.nan, 1, 3]))
    assert_close(traced(*operands, tensor(np.zeros((1, 1, 1, 3)))), [[[[2]]]])
