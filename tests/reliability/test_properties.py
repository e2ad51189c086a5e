"""Drawn shapes, strides, dtypes, options and frozen inputs, for every op on every backend of the CPU."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import normdispatch as nd
from normdispatch.dispatch.contract import family
from normdispatch.dispatch.op import OPS
from normdispatch.dtypes import FLOATS, round_values
from normdispatch.ops.masked_mean import cases as masked_mean
from normdispatch.ops.masks import cases as masks
from normdispatch.ops.rms_norm import cases as rms_norm
from normdispatch.testing.run import run_case
from support import attention
from support.properties import STRATEGIES, check_properties, layouts, seeded, subsets
from support.strides import fitted, laid_out, placement
from support.tensors import assert_close, normal, tensor, values

BACKENDS = ["cpu", "composed", "host"]
WITHOUT_CPU_KERNEL = "masked_mean", "attention.matmul"
PAIRS = [(it, op) for it in BACKENDS for op in STRATEGIES if it != "cpu" or op not in WITHOUT_CPU_KERNEL]


def test_every_op_has_a_strategy():
    assert set(map(family, OPS)) == set(map(family, STRATEGIES))


@pytest.mark.parametrize("examples", [30, pytest.param(1000, marks=pytest.mark.large)])
@pytest.mark.parametrize(("backend", "op"), PAIRS)
def test_any_valid_call_matches_the_reference(backend, op, examples):
    served = check_properties(backend, op, examples=examples)
    if backend == "cpu":
        del served["batch_norm.running", "composed"]  # for half-precision statistics
    assert {name for _, name in served} == {backend}


NINE_AXES = 2, 1, 2, 3, 1, 2, 2, 2, 3
NINE_BROADCAST = 2, 1, 1, 3, 1, 1, 2, 1, 3
_NINE_MASKS = masks.Mask(NINE_BROADCAST, "float32"), masks.Mask((2, 3), "bool"), {"causal": True}, ("scores", "mask")


@pytest.mark.parametrize(
    "case",
    [
        rms_norm.Case("any", NINE_AXES, dict.fromkeys(("x", "weight", "bias", "residual"), "float32")),
        masks.Case("mask_add", "any", NINE_AXES, "float32", *_NINE_MASKS),
        masks.Case("masked_softmax", "any", NINE_AXES, "float32", *_NINE_MASKS),
        masked_mean.Case("any", NINE_AXES, "float32", mask_shape=NINE_BROADCAST),
    ],
    ids=lambda case: case.op,
)
@pytest.mark.parametrize("backend", ["cpu", "composed"])
def test_the_highest_rank_that_paddle_has(backend, case):
    with nd.use_backends(*dict.fromkeys([backend, "composed"])):
        run_case(case)
    assert {name for _, name in nd.stats().calls} == {"composed" if case.op in WITHOUT_CPU_KERNEL else backend}


@st.composite
def attention_shapes(draw):
    batch, key_heads, group = (draw(st.integers(1, 3)) for _ in range(3))
    queries, keys, dim, value_dim = (draw(st.integers(1, 12)) for _ in range(4))
    return {
        "query": (batch, queries, key_heads * group, dim),
        "key": (batch, keys, key_heads, dim),
        "value": (batch, keys, key_heads, value_dim),
        "mask": (1, key_heads * group, queries, keys),
        "padding_mask": (batch, keys),
        "grad": (batch, queries, key_heads * group, value_dim),
    }


@pytest.mark.parametrize("backend", BACKENDS)
@settings(seeded, max_examples=25)
@given(
    shapes=attention_shapes(),
    layouts=layouts,
    dtype=st.sampled_from(FLOATS),
    frozen=subsets(["query", "key", "mask"]),
    causal=st.booleans(),
    scale=st.sampled_from([0.3, -0.5]),
)
def test_any_attention_matches_the_reference(backend, shapes, layouts, dtype, frozen, causal, scale):
    arrays, tensors = {}, {}
    for seed, ((name, shape), layout) in enumerate(zip(shapes.items(), layouts, strict=False)):
        drawn = normal(*shape, seed=seed)
        arrays[name] = fitted(round_values(1.0 * (drawn > -1) if name == "padding_mask" else drawn, dtype), layout)
        tensors[name] = laid_out(arrays[name], dtype, layout)
        tensors[name].stop_gradient = name in (*frozen, "padding_mask", "grad")
    before = {name: placement(it) for name, it in tensors.items()}
    *operands, padding, grad = tensors.values()
    nd.reset_stats()
    with nd.use_backends(*dict.fromkeys([backend, "composed"])):
        output = nd.attention(*operands, padding_mask=padding, causal=causal, scale=scale)
    output.backward(grad)

    query, key, value, mask, padding, grad = arrays.values()
    spelt_out = masks.addend_and_keep((len(query), *mask.shape[1:]), mask, True, padding, causal)
    right, weights, gradients = attention.reference(query, key, value, *spelt_out, scale, grad)
    # A softmax's gradient is a difference, which may cancel wholly: its error follows the size of the terms.
    repeated = np.abs(value).repeat(query.shape[2] // key.shape[2], 2)
    terms = np.einsum("bqhd,bkhd->bhqk", np.abs(grad), repeated) * weights
    terms += weights * terms.sum(-1, keepdims=True)
    per_key = np.einsum("bhqk,bqhd->bkhd", terms, np.abs(query)), np.einsum("bhqk,bqhd->bkhd", weights, np.abs(grad))
    scales = {"query": terms.sum(-1).max() * np.abs(key).max(), "mask": terms.sum(0).max()}
    scales |= {name: it.sum(2).max() for name, it in zip(("key", "value"), per_key, strict=True)}
    assert_close(output, right, np.full(right.shape, np.abs(value).max()))
    for name, gradient in gradients.items():
        if name in frozen:
            assert tensors[name].grad is None
        else:
            assert_close(tensors[name].grad, gradient, np.full(gradient.shape, scales[name]))
    products = "composed" if backend == "cpu" else backend
    assert nd.stats().calls == {("attention.matmul", products): 2, ("masked_softmax", backend): 1}
    assert before == {name: placement(it) for name, it in tensors.items()}
    assert all((values(tensors[name]) == array).all() for name, array in arrays.items())


# For four sizes: the shapes of the arguments, and that of the result.
EMPTY_CALLS = {
    nd.rms_norm: lambda a, b, c, d: ([(a, b, c, d), (d,)], (a, b, c, d)),
    nd.add_rms_norm: lambda a, b, c, d: ([(a, b, c, d), (a, b, c, d), (d,)], (a, b, c, d)),
    nd.layer_norm: lambda a, b, c, d: ([(a, b, c, d), (d,), (d,)], (a, b, c, d)),
    nd.add_layer_norm: lambda a, b, c, d: ([(a, b, c, d), (a, b, c, d), (d,)], (a, b, c, d)),
    nd.instance_norm: lambda a, b, c, d: ([(a, b, c, d), (b,), (b,)], (a, b, c, d)),
    nd.mask_add: lambda a, b, c, d: ([(a, b, c, d), (c, d)], (a, b, c, d)),
    nd.masked_softmax: lambda a, b, c, d: ([(a, b, c, d), (a, 1, 1, d)], (a, b, c, d)),
    nd.masked_mean: lambda a, b, c, d: ([(a, b, c, d), (a, 1, c, 1)], ()),
    nd.attention: lambda a, b, c, d: ([(a, b, 2, 3), (a, c, 1, 3), (a, c, 1, d)], (a, b, 2, d)),
    nd.batch_norm: lambda a, b, c, d: ([(a, b, c, d), *[(b,)] * 4], (a, b, c, d)),
}


@pytest.mark.parametrize("function", EMPTY_CALLS, ids=lambda function: function.__name__)
@settings(seeded, max_examples=15)
@given(
    sizes=st.tuples(*[st.integers(0, 3)] * 3).flatmap(lambda sizes: st.permutations([0, *sizes])),
    dtype=st.sampled_from(FLOATS),
    frozen=subsets(range(5)),
    training=st.booleans(),
)
def test_any_zero_size_call_gives_zeros_and_runs_no_kernel(function, sizes, dtype, frozen, training):
    shapes, result_shape = EMPTY_CALLS[function](*sizes)
    frozen += {nd.batch_norm: (1, 2), nd.masked_mean: (1,)}.get(function, ())
    inputs = [tensor(np.ones(shape), dtype, index not in frozen) for index, shape in enumerate(shapes)]
    result = function(*inputs, **({"training": training} if function is nd.batch_norm else {}))
    y = result[0] if isinstance(result, tuple) else result
    assert (tuple(y.shape), y.dtype, values(y).any()) == (result_shape, inputs[0].dtype, False)
    trainable = [it for it in inputs if not it.stop_gradient]
    assert y.stop_gradient == (not trainable)
    if trainable:
        y.backward(tensor(np.ones(result_shape), dtype))
    for it in trainable:
        assert (it.grad.shape, it.grad.dtype, values(it.grad).any()) == (it.shape, it.dtype, False)
    assert all((values(it) == 1).all() for it in inputs)
    assert function is nd.attention or {name for _, name in nd.stats().calls} == {"composed"}
