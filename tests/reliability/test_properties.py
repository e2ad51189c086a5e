"""Drawn shapes, strides, dtypes, options and frozen inputs, for every op on every backend of the CPU."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import normdispatch as nd
from normdispatch.dispatch.contract import family
from normdispatch.dispatch.op import OPS
from normdispatch.dtypes import FLOATS
from normdispatch.ops.masked_mean import cases as masked_mean
from normdispatch.ops.masks import cases as masks
from normdispatch.ops.rms_norm import cases as rms_norm
from normdispatch.testing.run import run_case
from support.attention import EXTRA_STEPS, small_blocks
from support.properties import STRATEGIES, check_properties, seeded, subsets
from support.tensors import tensor, values

BACKENDS = ["cpu", "composed", "host"]
WITHOUT_CPU_KERNEL = ("attention.matmul",)
PAIRS = [(it, op) for it in BACKENDS for op in STRATEGIES if it != "cpu" or op not in WITHOUT_CPU_KERNEL]


def test_every_op_has_a_strategy():
    assert set(map(family, OPS)) == set(map(family, STRATEGIES))


@pytest.mark.parametrize("examples", [30, pytest.param(1000, marks=pytest.mark.large)])
@pytest.mark.parametrize(("backend", "op"), PAIRS)
def test_any_valid_call_matches_the_reference(backend, op, examples):
    served = check_properties(backend, op, examples=examples)
    if backend == "cpu":
        del served["batch_norm.running", "composed"]  # for half-precision statistics
    assert {name for step, name in served if step not in EXTRA_STEPS} == {backend}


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
    assert {name for _, name in nd.stats().calls} == {backend}


def test_any_attention_matches_the_reference_in_blocks():
    with small_blocks(7):
        check_properties("composed", "attention", examples=20)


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
    assert {name for _, name in nd.stats().calls} == {"composed"}
