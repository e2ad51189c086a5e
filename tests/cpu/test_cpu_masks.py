"""The mask kernels of each instruction set that the machine has, against the float64 reference."""

import itertools

import numpy as np
import paddle
import pytest

import normdispatch as nd
from normdispatch.dtypes import FLOATS, LARGEST, round_values
from normdispatch.ops.masks import reference
from normdispatch.ops.masks.cases import Case, Mask
from normdispatch.testing.run import run_case
from support.tensors import assert_close, normal, tensor, values

OPS = ("mask_add", "masked_softmax")
BOTH = ("scores", "mask")


@pytest.fixture(autouse=True)
def without_the_guard():
    nd.configure(verify="off")


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("op", OPS)
def test_every_tail_length(isa, op, dtype):
    for keys in [*range(1, 35), 63, 65, 1023, 1025, 2081]:
        shape, padding = (2, 35 if keys < 100 else 3, keys), Mask((2, keys), "bool")
        run_case(Case(op, "plain", shape, dtype))
        run_case(Case(op, "full", shape, dtype, Mask((1, *shape[1:]), dtype), padding, {"causal": True}, BOTH))


@pytest.mark.parametrize("kind", ["float32", "float16", "bool"])
@pytest.mark.parametrize("op", OPS)
def test_every_broadcast(isa, op, kind):
    trainable = BOTH if kind in FLOATS else ("scores",)
    for shape in [(5, 19), (2, 3, 4, 19)]:
        for mask_shape in itertools.product(*((1, size) for size in shape)):
            for padding in (None, Mask((1, 19), "int64"), Mask((shape[0], 19), "int64")):
                run_case(Case(op, "broadcast", shape, "float32", Mask(mask_shape, kind), padding, {}, trainable))


@pytest.mark.parametrize("kind", ["float32", "bfloat16", "bool"])
@pytest.mark.parametrize("mask_shape", [(2, 1, 37, 2100), (1, 1, 37, 1), (2, 1, 1, 2100), (1, 2, 37, 2100)], ids=str)
@pytest.mark.parametrize("op", OPS)
def test_masks_that_span_several_blocks_of_queries(op, mask_shape, kind):
    for padding, causal in [(None, False), (Mask((2, 2100), "int32"), True)]:
        run_case(Case(op, "blocks", (2, 2, 37, 2100), "float32", Mask(mask_shape, kind), padding, {"causal": causal}))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_any_bit_of_a_selector_keeps_except_the_sign_of_a_zero(isa, dtype):
    def kept(padding_mask):
        return (values(nd.mask_add(paddle.zeros(padding_mask.shape, dtype), padding_mask=padding_mask)) == 0).tolist()

    for kind in ("uint8", "int8", "int16", "int32", "int64"):
        single_bits = 1 << np.arange(np.iinfo(kind).bits, dtype=np.uint64)
        row = np.stack([single_bits, 0 * single_bits], axis=1).reshape(1, -1).astype(kind)
        assert kept(paddle.to_tensor(row)) == (row != 0).tolist()
    for kind in FLOATS:
        assert kept(tensor([[0.0, -0.0, -0.5, np.nan] * 9], kind)) == [[False, False, True, True] * 9]


@pytest.mark.parametrize("dtype", FLOATS)
def test_mask_add_saturates_below_and_passes_nan_and_infinity(isa, dtype):
    lowest = -LARGEST[dtype]
    scores = tensor([[lowest, -np.inf, 1, np.nan, np.inf, np.nan] * 7], dtype, trainable=True)
    mask = tensor([[lowest, 0, -np.inf, 0, 0, np.nan] * 7], dtype)
    y = nd.mask_add(scores, mask, padding_mask=tensor([[1, 1, 1, 1, 1, 0] * 7]))
    np.testing.assert_array_equal(values(y), [[lowest, lowest, lowest, np.nan, np.inf, lowest] * 7])
    y.backward(tensor([[1, 2, 3, 4, 5, np.nan] * 7], dtype))
    np.testing.assert_array_equal(values(scores.grad), [[1, 2, 3, 4, 5, 0] * 7])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("background", [0, -1e4, -np.inf])
def test_softmax_confines_nan_to_the_kept_entries_of_its_row(isa, dtype, poison, background):
    scores, keep = np.full((75, 75), background, float), np.arange(75) % 5 != 2
    scores[:, 0] = 0 if np.isfinite(background) else background
    np.fill_diagonal(scores, poison)
    y = values(nd.masked_softmax(tensor(scores, dtype), tensor(keep[None], "bool")))
    live = keep & (scores != -np.inf)
    assert (np.isnan(y) == (live & keep[:, None])).all()
    assert (y[~live] == 0).all()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("op", OPS)
def test_nan_under_a_causal_mask_leaks_in_neither_direction(isa, op, dtype):
    def results(hidden):
        scores, mask, grad = (np.where(np.tri(50), normal(50, 50, seed=seed), hidden) for seed in range(3))
        inputs = [tensor(array, dtype, trainable=True) for array in (scores, mask)]
        y = getattr(nd, op)(*inputs, causal=True)
        return [t.numpy().tobytes() for t in (y, *paddle.grad([y], inputs, [tensor(grad, dtype)]))]

    assert results(np.nan) == results(0)


@pytest.mark.parametrize(("dtype", "lowest"), [("float32", -120), ("float64", -760)])
def test_the_exponential_is_accurate_over_its_range_and_never_subnormal(isa, dtype, lowest):
    exponents = round_values(np.linspace(lowest, 0, 100_001), dtype)
    y = nd.masked_softmax(tensor(np.stack([exponents, 0 * exponents], axis=1), dtype))
    expected = np.stack([np.exp(exponents), np.ones_like(exponents)], axis=1) / (1 + np.exp(exponents))[:, None]
    assert_close(y, expected, scale=expected)
    assert ((values(y) == 0) | (values(y) >= np.finfo(dtype).tiny)).all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_very_long_row_does_not_drift(isa, dtype):
    scores = np.full((1, (1 << 21) + 3), -0.125)
    scores[0, 0] = 0
    assert_close(nd.masked_softmax(tensor(scores, dtype)), *reference.softmax(scores))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("shape", "mask_shape"), [((1_000_000, 2), (1, 2)), ((2, 1_000_000), (2, 1))], ids=str)
def test_a_mask_gradient_of_a_million_terms_does_not_drift(isa, dtype, shape, mask_shape):
    mask = tensor(np.zeros(mask_shape), dtype, trainable=True)
    nd.mask_add(paddle.zeros(shape, dtype), mask).backward(tensor(np.full(shape, 0.1), dtype))
    assert_close(mask.grad, np.full(mask_shape, 100_000))
