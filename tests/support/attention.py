import contextlib
from unittest import mock

import numpy as np

import normdispatch as nd
import normdispatch._api
from normdispatch.dispatch.op import OPS
from normdispatch.dtypes import round_values
from normdispatch.ops.attention import blocks
from normdispatch.ops.masks.cases import addend_and_keep
from support.tensors import assert_close, normal, tensor, values

# These take no notice of `use_backends`, and no plugin can serve them.
EXTRA_STEPS = {f"attention.{name}" for name in ("seen_keys", "logits", "without_sink", "dropout")}
OPS_FOR_PLUGINS = {name: op for name, op in OPS.items() if name not in EXTRA_STEPS}
PATHS = "fused", "steps", "blocks"


def small_blocks(queries=2):
    """Every call of more queries than this is cut into blocks."""
    return mock.patch.multiple(blocks, MOST_SCORES_AT_ONCE=0, SCORES_PER_BLOCK=0, LEAST_QUERIES_PER_BLOCK=queries)


@contextlib.contextmanager
def on_path(path):
    """The calls within go to the CPU's fused kernel, to the steps, or to the steps on blocks of two queries."""
    previous = nd.configure(strict=True, disable=[] if path == "fused" else ["cpu:attention"])
    with small_blocks() if path == "blocks" else contextlib.nullcontext():
        yield
    nd.configure(previous)
    served = nd.stats().calls
    assert (("attention", "cpu") in served) == (path == "fused")
    assert (("masked_softmax", "cpu") in served) or path == "fused"


def reference(query, key, value, addend, keep, scale, grad):
    """Attention and its gradients in float64, with the key heads repeated."""
    group = query.shape[2] // key.shape[2]
    key, value = key.repeat(group, 2), value.repeat(group, 2)
    logits = np.einsum("bqhd,bkhd->bhqk", query, key) * scale + addend
    powers = np.where(keep, np.exp(logits - logits.max(-1, keepdims=True)), 0)
    weights = powers / np.maximum(powers.sum(-1, keepdims=True), 1e-300)
    dweights = np.einsum("bqhd,bkhd->bhqk", grad, value)
    dlogits = weights * (dweights - (dweights * weights).sum(-1, keepdims=True))

    def per_key_head(gradient):
        return gradient.reshape(*gradient.shape[:2], -1, group, gradient.shape[3]).sum(3)

    gradients = {
        "query": np.einsum("bhqk,bkhd->bqhd", dlogits, key) * scale,
        "key": per_key_head(np.einsum("bhqk,bqhd->bkhd", dlogits, query)) * scale,
        "value": per_key_head(np.einsum("bhqk,bqhd->bkhd", weights, grad)),
        "mask": dlogits.sum(0, keepdims=True),
    }
    return np.einsum("bhqk,bkhd->bqhd", weights, value), weights, gradients


def check_attention(
    queries=5, keys=7, key_heads=2, dtype="float32", frozen=(), place=None, return_weights=False, **options
):
    """Four query heads, a trained additive mask and left padding, in both directions against the reference."""
    shapes = {
        "query": (2, queries, 4, 8),
        "key": (2, keys, key_heads, 8),
        "value": (2, keys, key_heads, 6),
        "mask": (1, 4, queries, keys),
    }
    arrays = {name: round_values(normal(*shape, seed=i), dtype) for i, (name, shape) in enumerate(shapes.items())}
    inputs = {name: tensor(array, dtype, name not in frozen, place) for name, array in arrays.items()}
    padding = np.arange(keys) >= np.array([[0], [3]])
    padding_mask = tensor(padding, "int64", place=place)
    result = nd.attention(**inputs, padding_mask=padding_mask, return_weights=return_weights, **options)
    output, *weights = result if return_weights else [result]
    grad = round_values(normal(2, queries, 4, 6, seed=9), dtype)
    output.backward(tensor(grad, dtype, place=place))

    masks = addend_and_keep((2, 4, queries, keys), arrays.pop("mask"), True, padding, options.get("causal"))
    scale = options.get("scale", 8**-0.5)
    y, probabilities, gradients = reference(*arrays.values(), *masks, scale, grad)
    checks = [(output, y), *((it, probabilities) for it in weights)]
    for result, right in checks + [(inputs[name].grad, gradients[name]) for name in inputs if name not in frozen]:
        assert (result.dtype, str(result.place)) == (inputs["query"].dtype, str(inputs["query"].place))
        assert_close(result, right)
    assert all(inputs[name].grad is None for name in frozen)


def check_dropout_is_replayed(recompute=None, place=None):
    """With the identity for the values, the output is the weights as applied, and so is each column of dvalue."""
    query, key = (tensor(np.zeros((1, length, 1, 64)), place=place) for length in (3, 64))
    value = tensor(np.eye(64)[None, :, None], trainable=True, place=place)

    def attend(value):
        return nd.attention(query, key, value, dropout=0.5)

    y = recompute(attend, value) if recompute else attend(value)
    y.backward(tensor(np.ones(y.shape), place=place))
    assert set(values(y).ravel()) == {0, 1 / 32}
    assert (values(y).sum((0, 1, 2)) == values(value.grad)[0, :, 0].T).all()
