import itertools

import numpy as np
import paddle
import pytest

import normdispatch as nd
from normdispatch.dtypes import FLOATS, round_values
from normdispatch.ops.masked_mean.cases import Case
from normdispatch.testing.run import run_case
from support.tensors import assert_close, normal, tensor, values


@pytest.fixture(autouse=True)
def without_the_guard():
    nd.configure(verify="off")


def results(x, mask):
    x.stop_gradient = False
    y = nd.masked_mean(x, mask)
    return y, *paddle.grad(y, x)


def bits(tensors):
    return [it.numpy().tobytes() for it in tensors]


@pytest.mark.parametrize("shape", [(3, 5, 2, 7), (9, 11, 257), (2, 17_001), (9001, 3)], ids=str)
def test_every_broadcast(isa, shape):
    for mask_shape in itertools.product(*((1, size) for size in shape)):
        run_case(Case("any", shape, "float32", mask_shape=mask_shape, share_kept=0.7))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("mask_shape", [(1, 1, 2051), (3, 1, 2051), (3, 131, 1)], ids=str)
def test_neither_the_thread_count_nor_expanding_the_mask_changes_a_bit(isa, dtype, mask_shape):
    x, keep = tensor(normal(3, 131, 2051), dtype), normal(*mask_shape, seed=1) > 0
    expected = bits(results(x, paddle.to_tensor(np.broadcast_to(keep, x.shape).copy())))
    for num_threads in (1, 2, 7):
        nd.configure(num_threads=num_threads)
        assert bits(results(x, paddle.to_tensor(keep))) == expected


@pytest.mark.parametrize(
    ("dtype", "mask"),
    [
        *((dtype, [-0.0, np.nan, 0, -2]) for dtype in FLOATS),
        *((dtype, [0, 1, 0, 1 << bit]) for dtype, bit in (("uint8", 7), ("int16", 8), ("int32", 16), ("int64", 32))),
    ],
)
def test_any_value_but_zero_selects(isa, dtype, mask):
    mask = tensor(mask, dtype) if dtype in FLOATS else paddle.to_tensor(np.array(mask, dtype))
    y, dvalues = results(tensor([np.nan, 1, np.inf, 3]), mask)
    assert (y.item(), dvalues.tolist()) == (2, [0, 0.5, 0, 0.5])


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_nan_reaches_only_what_is_selected(isa, dtype):
    x = tensor([np.nan, 1], dtype, trainable=True)
    y = nd.masked_mean(x, tensor([1, 0], "bool"))
    (dvalues,) = paddle.grad(y, x, tensor(np.nan, dtype))
    assert np.isnan(values(y))
    np.testing.assert_array_equal(values(dvalues), [np.nan, 0])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_sum_does_not_drift(isa, dtype):
    y = nd.masked_mean(paddle.full([4099, 1025], 0.1, dtype), paddle.ones([1, 1], "bool"))
    assert_close(y, round_values(np.array(0.1), dtype))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("width", [2048, 4096, 7001])
def test_long_rows_that_one_flag_decides(isa, dtype, width):
    keep = np.array([0, 1, 1, 0, 0, 1, 0, 1, 0], bool)[:, None]
    x = tensor(np.where(keep, 1 + normal(9, width), np.nan), dtype)
    y, dvalues = results(x, paddle.to_tensor(keep))
    assert_close(y, values(x)[keep[:, 0]].mean())
    assert bits([y, dvalues]) == bits(results(x, paddle.to_tensor(np.repeat(keep, width, 1))))
    np.testing.assert_array_equal(values(dvalues) != 0, np.repeat(keep, width, 1))
