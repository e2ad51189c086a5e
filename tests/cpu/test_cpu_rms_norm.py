"""The RMSNorm kernels of each instruction set that the machine has, against the float64 reference."""

import itertools

import numpy as np
import paddle
import pytest

import normdispatch as nd
from normdispatch.dtypes import FLOATS
from normdispatch.ops.rms_norm.cases import Case
from normdispatch.testing.run import run_case
from support.tensors import assert_close, normal, tensor

NARROW = ("float32", "float16", "bfloat16")


def every_tensor(dtype):
    return dict.fromkeys(("x", "weight", "bias", "residual"), dtype)


@pytest.mark.parametrize("dtype", FLOATS)
def test_every_tail_length(isa, dtype):
    nd.configure(verify="off")
    for width in [*range(1, 67), 511, 513, 1023, 1025, 2047, 2048, 2049, 2081]:
        run_case(Case("plain", (35 if width < 100 else 3, width), {"x": dtype, "weight": dtype}))
        run_case(Case("full", (3, width), every_tensor(dtype)))


@pytest.mark.parametrize("x", NARROW)
def test_every_mix_of_narrow_dtypes(isa, x):
    nd.configure(verify="off")
    for residual, out_dtype, round_to in itertools.product((None, *NARROW), NARROW, NARROW):
        dtypes = {"x": x, "weight": round_to} | ({"residual": residual, "bias": out_dtype} if residual else {})
        run_case(Case("mix", (37, 96), dtypes, {"out_dtype": out_dtype, "round_to": round_to}))


@pytest.mark.parametrize("dtype", FLOATS)
def test_misaligned_views_give_the_same_bits_and_ignore_their_neighbours(isa, dtype):
    def view(values, offset):
        padded = np.concatenate([np.full(offset, np.nan), values.ravel(), np.full(64, np.nan)])
        result = tensor(padded, dtype)[offset : offset + values.size].reshape(values.shape)
        assert (result.data_ptr() % 16 == 0) == (offset == 0)
        result.stop_gradient = False
        return result

    def results(offset):
        x, residual, grad = (view(normal(19, 75, seed=seed), offset) for seed in range(3))
        weight, bias = (view(normal(75, seed=seed), offset) for seed in range(2))
        y, total = nd.add_rms_norm(x, residual, weight, bias=bias)
        grads = paddle.grad([y], [x, weight, bias], [grad])
        return [t.numpy().tobytes() for t in (nd.rms_norm(x, weight), y, total, *grads)]

    assert results(1) == results(3) == results(0)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_very_wide_row_does_not_drift(isa, dtype):
    y = nd.rms_norm(tensor(np.full((1, (1 << 21) + 3), 0.1), dtype), epsilon=0.0)
    assert_close(y, np.ones(y.shape))


def test_sums_over_millions_of_rows_do_not_drift(isa):
    rows = 3_000_000
    weight, bias = tensor([1, 1], trainable=True), tensor([0, 0], trainable=True)
    y = nd.rms_norm(paddle.ones([rows, 2]), weight, 0.0, bias=bias)
    y.backward(paddle.full([rows, 2], 0.1))
    assert_close(weight.grad, [0.1 * rows] * 2)
    assert_close(bias.grad, [0.1 * rows] * 2)


@pytest.mark.parametrize("dtype", FLOATS)
def test_nan_and_infinity_stay_in_their_rows(isa, dtype):
    x = normal(40, 64)
    clean = nd.rms_norm(tensor(x, dtype)).numpy()
    x[3, 5], x[18, 63] = np.nan, np.inf
    spoilt = nd.rms_norm(tensor(x, dtype)).numpy()
    assert np.flatnonzero((clean != spoilt).any(axis=1)).tolist() == [3, 18]
