import numpy as np

import normdispatch as nd
from normdispatch.dtypes import round_values
from normdispatch.ops.masks.cases import addend_and_keep
from support.tensors import assert_close, normal, tensor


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


def check_attention(queries=5, keys=7, key_heads=2, dtype="float32", frozen=(), place=None, **options):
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
    output, weights = nd.attention(**inputs, padding_mask=padding_mask, return_weights=True, **options)
    grad = round_values(normal(2, queries, 4, 6, seed=9), dtype)
    output.backward(tensor(grad, dtype, place=place))

    masks = addend_and_keep((2, 4, queries, keys), arrays.pop("mask"), True, padding, options.get("causal"))
    *expected, gradients = reference(*arrays.values(), *masks, options.get("scale", 8**-0.5), grad)
    results = [output, weights, *(inputs[name].grad for name in inputs if name not in frozen)]
    expected += [gradients[name] for name in inputs if name not in frozen]
    for result, right in zip(results, expected, strict=True):
        assert (result.dtype, str(result.place)) == (inputs["query"].dtype, str(inputs["query"].place))
        assert_close(result, right)
    assert all(inputs[name].grad is None for name in frozen)
