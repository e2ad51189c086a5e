"""The mask kernels give the same bits however a call is split, aligned or stored."""

import numpy as np
import paddle
import pytest

import normdispatch as nd
from normdispatch.dtypes import FLOATS
from support.tensors import normal, tensor

pytestmark = pytest.mark.parametrize("op", [nd.mask_add, nd.masked_softmax], ids=lambda op: op.__name__)


@pytest.fixture(autouse=True)
def without_the_guard():
    nd.configure(verify="off")


def results(op, scores, mask, grad, train_mask=True, **options):
    """y, dscores and, if the mask trains, dmask."""
    scores.stop_gradient, mask.stop_gradient = False, not train_mask
    y = op(scores, mask, **options)
    return [t.numpy() for t in (y, *paddle.grad([y], [scores, mask] if train_mask else [scores], [grad]))]


def bits(arrays):
    return [array.tobytes() for array in arrays]


def inputs(shape, mask_shape, dtype):
    return [tensor(normal(*size, seed=seed), dtype) for seed, size in enumerate((shape, mask_shape, shape))]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("mask_shape", [(2, 1, 301, 333), (1, 1, 1, 333), (1, 3, 1, 1)], ids=str)
def test_the_thread_count_and_a_frozen_mask_change_no_bit(isa, op, dtype, mask_shape):
    tensors = inputs((2, 3, 301, 333), mask_shape, dtype)
    options = {"causal": True, "padding_mask": tensor(normal(2, 333) > -1, "bool")}
    expected = bits(results(op, *tensors, **options))
    for num_threads in (1, 2, 3, 7):
        nd.configure(num_threads=num_threads)
        assert bits(results(op, *tensors, **options)) == expected
        assert bits(results(op, *tensors, train_mask=False, **options)) == expected[:2]


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_row_does_not_depend_on_the_other_rows(isa, op, dtype):
    tensors = inputs((53, 1100), (53, 1100), dtype)
    together = results(op, *tensors)
    for row in (0, 1, 30, 52):
        alone = results(op, *(paddle.to_tensor(t.numpy()[row : row + 1]) for t in tensors))
        assert bits(alone) == bits(array[row] for array in together)


@pytest.mark.parametrize("dtype", FLOATS)
def test_misaligned_views_give_the_same_bits_and_ignore_their_neighbours(isa, op, dtype):
    def view(values, offset):
        padded = np.concatenate([np.full(offset, np.nan), values.ravel(), np.full(64, np.nan)])
        result = tensor(padded, dtype)[offset : offset + values.size].reshape(values.shape)
        assert (result.data_ptr() % 16 == 0) == (offset == 0)
        return result

    def run(offset):
        tensors = (view(normal(19, 75, seed=seed), offset) for seed in range(3))
        return bits(results(op, *tensors, padding_mask=view(normal(1, 75) > -1, offset)))

    assert run(1) == run(3) == run(0)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("keys", [96, 101])
def test_outputs_beyond_the_cache_match_small_ones(isa, op, dtype, keys):
    nd.configure(num_threads=4)  # With fewer, a Skylake server keeps its stores in the cache.
    scores, mask, grad = inputs((1, 90, keys), (1, 90, keys), dtype)
    copies = (13 << 20) // scores.numpy().nbytes
    many_scores, many_grads = (paddle.to_tensor(np.tile(t.numpy(), (copies, 1, 1))) for t in (scores, grad))
    small = results(op, scores, mask, grad, train_mask=False, causal=True)
    large = results(op, many_scores, mask, many_grads, train_mask=False, causal=True)
    assert bits(large) == [expected * copies for expected in bits(small)]
