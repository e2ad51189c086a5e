"""A tokenizer's float mask is never added to the scores just because its shape fits."""

import numpy as np
import paddle
import pytest

import normdispatch as nd
from support.tensors import assert_close, normal, tensor

TOKENS = np.array([[1, 1, 1], [1, 1, 0]])


def attend(scores, mask):
    batch, heads, queries, keys = scores.shape
    key = paddle.ones([batch, keys, heads, 4])
    return nd.attention(paddle.ones([batch, queries, heads, 4]), key, key, mask)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("op", [attend, nd.mask_add, nd.masked_softmax])
@pytest.mark.parametrize(("batch", "mask"), [(2, TOKENS), (2, np.ones((2, 3))), (1, TOKENS[1:]), (4, TOKENS[1:])])
def test_it_is_refused_even_after_an_added_mask_of_its_shape(op, batch, mask, dtype):
    scores = paddle.ones([batch, 5, len(mask), 3])
    op(scores, tensor((mask - 1) * 1e9, dtype))
    with pytest.raises(ValueError, match=r"zeros and ones.*padding_mask=.*mask\[None, None\]"):
        op(scores, tensor(mask, dtype))


@pytest.mark.parametrize("op", [nd.mask_add, nd.masked_softmax])
@pytest.mark.parametrize("shape", [[2, 3], [2, 2, 3]])
def test_it_is_refused_at_lower_ranks(op, shape):
    with pytest.raises(ValueError, match="padding_mask="):
        op(paddle.ones(shape), tensor(TOKENS))


def test_a_mask_that_cannot_be_a_tokenizers_is_added():
    scores = normal(2, 1, 2, 3)
    for mask, trainable in (TOKENS[None, None], False), (TOKENS, True), (TOKENS * 0, False), (TOKENS - 0.5, False):
        assert_close(nd.mask_add(tensor(scores), tensor(mask, trainable=trainable)), scores + mask)
    assert_close(nd.mask_add(tensor(scores[:1]), tensor(TOKENS)), scores[:1] + TOKENS)


@pytest.mark.parametrize("op", [attend, nd.masked_softmax])
def test_a_traced_graph_refuses_the_shape(op):
    def call(scores, mask):
        return op(scores, mask)

    traced = paddle.jit.to_static(call, full_graph=True)
    with pytest.raises(ValueError, match="padding_mask="):
        traced(paddle.ones([2, 1, 2, 3]), tensor(TOKENS))


@pytest.mark.parametrize("length", [3, None])
def test_an_export_for_any_batch_refuses_it_too(length):
    def call(scores, mask):
        return nd.masked_softmax(scores, mask)

    specs = [paddle.static.InputSpec(it) for it in ([None, 1, length, length], [None, length])]
    with pytest.raises(ValueError, match="padding_mask="):
        paddle.jit.to_static(call, specs, full_graph=True)(paddle.ones([3, 1, 3, 3]), paddle.ones([3, 3]))
