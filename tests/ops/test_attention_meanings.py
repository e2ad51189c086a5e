"""What attention's options mean, on each of its paths. The links are reports of the same fault in other libraries."""

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute

import normdispatch as nd
from normdispatch.dtypes import round_values
from support.attention import check_dropout_is_replayed, reference
from support.tensors import assert_close, normal, tensor, values

pytestmark = pytest.mark.usefixtures("attention_path")


def sequence(items, trainable=False):
    return tensor(np.reshape(items, (1, -1, 1, 1)), trainable=trainable)


def attend(query, key, value, *mask, **options):
    return nd.attention(sequence(query), sequence(key), sequence(value), *mask, **options).flatten()


@pytest.mark.parametrize("dtype", ["bool", "int64"])
@pytest.mark.parametrize(("name", "shape"), [("padding_mask", (1, 3)), ("mask", (1, 1, 1, 3))])
def test_the_unfilled_part_of_a_cache_is_never_used(name, shape, dtype):
    """https://github.com/Dao-AILab/flash-attention/issues/2374"""
    inputs = [sequence(it, True) for it in ([1], [0, 1, np.nan], [1, 2, np.nan])]
    y = nd.attention(*inputs, **{name: tensor(np.reshape([1, 1, 0], shape), dtype)})
    y.sum().backward()
    assert_close(y.flatten(), [1.731059])
    for it, right in zip(inputs, ([0.196612], [-0.196612, 0.196612, 0], [0.268941, 0.731059, 0]), strict=True):
        assert_close(it.grad.flatten(), right, np.abs(np.sign(right)))


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("hidden", [2, 3000])
def test_the_first_keys_may_all_be_masked(queries, hidden):
    """https://github.com/pytorch/pytorch/pull/130014"""
    mask = tensor([[[[-np.inf] * hidden + [0, 0]]]])
    assert_close(attend([1] * queries, [0] * hidden + [1, 2], [10] * hidden + [30, 40], mask), [37.310586] * queries)


def test_causal_ends_at_the_last_key():
    """https://github.com/Dao-AILab/flash-attention/issues/282"""
    assert_close(attend([1, 1], [0, 1, 2], [1, 2, 4], causal=True), [1.731059, 3.240451])
    assert_close(attend([1, 1, 1], [0, 1], [1, 2], causal=True), [0, 1, 1.731059])


def test_a_window_counts_the_querys_own_key():
    """https://github.com/huggingface/transformers/issues/39408"""
    assert_close(attend([0, 0], [0] * 5, [1, 2, 4, 8, 16], causal=True, window=2), [6, 12])
    assert_close(attend([0, 0, 0], [0] * 5, [1, 2, 4, 8, 16], window=2), [14 / 3, 28 / 3, 12])


def test_neighbouring_heads_share_a_key_head():
    """https://github.com/marin-community/levanter/pull/449"""
    query = tensor(np.reshape([1, 2, -1, 0.5], (1, 1, 4, 1)))
    key, value = (tensor(np.reshape(it, (1, 2, 2, 1)), trainable=True) for it in ([0, 1, 1, -1], [1, 2, 3, 5]))
    y = nd.attention(query, key, value)
    y.sum().backward()
    assert_close(y.flatten(), [2.462117, 2.761594, 4.642391, 2.806824])
    assert_close(key.grad.flatten(), [-0.813198, 0.020063, 0.813198, -0.020063])
    assert_close(value.grad.flatten(), [0.388144, 0.850262, 1.611856, 1.149738])


def test_keys_and_values_may_have_different_strides():
    """https://github.com/flagos-ai/FlagAttention/issues/45"""
    key = sequence([0, 9, 1, 9, 2, 9])[:, ::2]
    assert_close(nd.attention(sequence([1]), key, sequence([1, 2, 4])).flatten(), [3.240451])
    assert not key.is_contiguous()


def test_a_shared_bias_may_be_all_that_trains():
    """https://github.com/pytorch/pytorch/pull/188302"""
    inputs = [tensor(np.reshape(it, (2, -1, 1, 1))) for it in ([1, -1], [0, 1, 0, 1], [1, 3, 2, 8])]
    mask = tensor([[0, 0.5]], trainable=True)
    nd.attention(*inputs, mask).sum().backward()
    assert_close(mask.grad, [[-1.708315, 1.708315]])


@pytest.mark.parametrize("reentrant", [None, True, False])
def test_backward_and_recompute_replay_dropout(reentrant):
    """https://github.com/Dao-AILab/flash-attention/issues/2088"""
    check_dropout_is_replayed(None if reentrant is None else lambda *it: recompute(*it, use_reentrant=reentrant))


def test_each_call_head_and_query_draws_its_own_dropout_from_paddles_generator():
    query, key = paddle.zeros([2, 5, 2, 64]), paddle.zeros([2, 64, 2, 64])
    value = tensor(np.broadcast_to(np.eye(64)[:, None], key.shape))

    def draw():
        return values(nd.attention(query, key, value, dropout=0.5)).reshape(-1, 64) != 0

    paddle.seed(3)
    rows = np.concatenate([draw(), draw()])
    assert len(np.unique(rows, axis=0)) == 40
    assert 0.45 < rows.mean() < 0.55
    paddle.seed(3)
    assert (draw() == rows[:20]).all()
    assert not values(nd.attention(query, key, value, dropout=1)).any()


def test_the_cap_comes_after_the_scale_and_before_the_mask():
    weight = 1 / (1 + np.exp(-(2 * np.tanh(0.5 * 6 / 2) + 1)))
    assert_close(attend([3], [0, 2], [0, 1], tensor([[[[0, 1]]]]), scale=0.5, softcap=2), [weight])


def test_a_sink_is_an_unscaled_logit_without_a_value():
    sinks = tensor([np.log(2)], trainable=True)
    y = attend([0, 0, 0], [0, 0], [3, 9], causal=True, scale=5.0, sinks=sinks)
    y.sum().backward()
    assert_close(y, [0, 1, 3])
    assert_close(sinks.grad, [-1 * 2 / 3 - 3 * 2 / 4])


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize(
    ("causal", "per_key", "seen"),
    [
        (True, [[2], [2], [4], [4]], ["1000", "1100", "0010", "0011"]),
        (True, [[1, 3], [4, 4], [3, 4], [0, 0]], ["1000", "0100", "0110", "1101"]),
        (False, [[2, 0], [2, 0], [4, 2], [4, 1]], ["1100", "1101", "0011", "0011"]),
        (False, [[1, 2, 3, 4], [0, 0, 0, 1], [2, 4, 0, 1], [4, 4, 4, 4]], ["1001", "0111", "1101", "0101"]),
    ],
)
def test_startend_row_indices(causal, per_key, seen, dtype):
    keep = np.array([list(row) for row in seen]) == "1"
    arrays = [normal(1, 4, 2, 3, seed=seed) for seed in range(4)]
    inputs = [tensor(it, trainable=True) for it in arrays[:3]]
    y = nd.attention(*inputs, causal=causal, startend_row_indices=tensor([[per_key]], dtype))
    y.backward(tensor(arrays[3]))
    right, _, gradients = reference(*arrays[:3], 0, keep, 3**-0.5, arrays[3])
    for found, expected in zip([y, *(it.grad for it in inputs)], [right, *gradients.values()], strict=False):
        assert_close(found, expected)


def test_a_row_of_the_lowest_value_is_uniform_and_one_of_minus_infinity_is_zeros():
    lowest = np.finfo(np.float32).min
    mask = tensor([[lowest] * 3, [-np.inf] * 3, [0, lowest, -np.inf]])
    query, key, value = sequence([1, 1, 1]), sequence([0, 1, 2]), sequence([3, 6, 12], True)
    y = nd.attention(query, key, value, mask)
    y.sum().backward()
    assert_close(y.flatten(), [7, 0, 3])
    assert_close(value.grad.flatten(), [4 / 3, 1 / 3, 1 / 3])


def test_a_tiny_float16_gradient_is_zero():
    """Paddle 3.3's own cast makes 1e-5 of 1e-24."""
    query, key, value = (tensor(np.reshape(it, (1, -1, 1, 1)), "float16", True) for it in ([1], [0, 55], [1, 1]))
    nd.attention(query, key, value).sum().backward()
    assert value.grad.flatten().tolist() == [0, 1]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_gradients_survive_an_offset_that_all_keys_and_values_share(dtype):
    offsets = [0, 10 * normal(16, seed=7), 3 * normal(16, seed=8), 0]
    arrays = [round_values(normal(1, 24, 2, 16, seed=seed) + it, dtype) for seed, it in enumerate(offsets)]
    inputs = [tensor(it, dtype, True) for it in arrays[:3]]
    nd.attention(*inputs).backward(tensor(arrays[3], dtype))
    for it, right in zip(inputs, reference(*arrays[:3], 0, True, 0.25, arrays[3])[2].values(), strict=False):
        assert_close(it.grad, right)


def test_an_index_beyond_32_bits_hides_nothing():
    never = tensor([[[[2**40], [2**40]]]], "int64")
    assert_close(attend([0, 0], [0, 0], [2, 4], causal=True, startend_row_indices=never), [2, 3])
