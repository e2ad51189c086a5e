"""What the mask ops mean, with the failures that users of other libraries have reported."""

import numpy as np
import paddle
import pytest

import normdispatch as nd
from normdispatch.dtypes import FLOATS, LARGEST
from support.tensors import assert_close, normal, tensor, values

OPS = [nd.mask_add, nd.masked_softmax]


@pytest.mark.parametrize("width", [2, 8])
def test_a_fully_masked_row(backend, width):
    """https://github.com/pytorch/pytorch/issues/103963"""
    scores, mask = tensor(np.zeros((1, width)), trainable=True), tensor(np.zeros((1, width)), "bool")
    weights = nd.masked_softmax(scores, mask)
    weights.backward(tensor(normal(1, width)))
    assert weights.tolist() == scores.grad.tolist() == [[0] * width]
    assert nd.masked_softmax(scores, tensor(np.full((1, width), -np.inf))).tolist() == [[0] * width]
    assert np.isfinite(values(nd.mask_add(scores, mask))).all()


@pytest.mark.parametrize("dtype", FLOATS)
def test_causal_and_padding_masks_together_do_not_overflow(backend, dtype):
    """https://github.com/huggingface/transformers/pull/27114"""
    m, scores = -LARGEST[dtype], tensor(np.zeros((1, 3, 3)), dtype)
    expected = [[[m, m, m], [m, m, m], [m, m, 0]]]
    assert values(nd.mask_add(scores, padding_mask=tensor([[0, 0, 1]], "int64"), causal=True)).tolist() == expected
    causal = nd.mask_add(scores, causal=True)
    assert values(nd.mask_add(causal, tensor([[[m, m, 0]]], dtype))).tolist() == expected


def test_nan_under_a_mask_does_not_leak(backend):
    """https://github.com/pytorch/pytorch/issues/101967"""
    scores, mask = tensor([[0, np.nan]], trainable=True), tensor([[1, 0]], "bool")
    weights, added = nd.masked_softmax(scores, mask), nd.mask_add(scores, mask)
    paddle.autograd.backward([weights, added], [tensor([[1, np.nan]]), tensor([[1, np.nan]])])
    assert weights.tolist() == scores.grad.tolist() == [[1, 0]]
    assert added.tolist() == [[0, -LARGEST["float32"]]]


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_kept_nan_or_infinity_spoils_only_the_kept_positions_of_its_row(backend, poison):
    scores = tensor([[poison, 1, 1, -np.inf], [0, 0, 0, -np.inf]])
    weights = nd.masked_softmax(scores, padding_mask=tensor([[1, 1, 0, 1]]))
    np.testing.assert_array_equal(values(weights), [[np.nan, np.nan, 0, 0], [0.5, 0.5, 0, 0]])
    lowest = -LARGEST["float32"]
    np.testing.assert_array_equal(values(nd.mask_add(scores))[0], [poison, 1, 1, lowest])


@pytest.mark.parametrize("hidden", [-1e9, -LARGEST["float32"]])
def test_a_row_under_a_finite_mask_is_uniform_as_in_float32(backend, hidden):
    assert nd.masked_softmax(tensor(normal(1, 4)), tensor(np.full((1, 4), hidden))).tolist() == [[0.25] * 4]


def test_causal_aligns_to_the_last_key(backend):
    assert_close(nd.masked_softmax(paddle.zeros([2, 4]), causal=True), [[1 / 3] * 3 + [0], [1 / 4] * 4])


def test_a_float_padding_mask_selects_and_gets_no_gradient(backend):
    padding = tensor([[1e-30, -0.0, -2]], trainable=True)
    weights = nd.masked_softmax(paddle.zeros([1, 1, 3]), padding_mask=padding)
    assert weights.tolist() == [[[0.5, 0, 0.5]]]
    assert weights.stop_gradient


@pytest.mark.parametrize("op", OPS)
def test_strided_arguments_are_valid_and_stay_strided(backend, op):
    scores, mask = tensor(normal(2, 5, 4)).transpose([0, 2, 1]), tensor(normal(5, 4, seed=1)).T
    assert op(scores, mask).tolist() == op(scores.clone(), mask.clone()[None]).tolist()
    assert not scores.is_contiguous()
    assert not mask.is_contiguous()


@pytest.mark.parametrize("op", OPS)
def test_scores_and_a_mask_of_their_shape_do_not_share_a_gradient(backend, op):
    scores, mask = tensor(normal(2, 3), trainable=True), tensor(normal(2, 3, seed=1), trainable=True)
    grads = []
    for _ in range(3):
        op(scores, mask).backward(tensor(normal(2, 3, seed=2)))
        grads.append(values(scores.grad))
    assert_close(mask.grad, 3 * grads[0])


@pytest.mark.parametrize("leaves", [True, False])
@pytest.mark.parametrize("op", OPS)
def test_second_order(backend, op, leaves):
    def gradients(function):
        inputs = [tensor(normal(*shape, seed=i), "float64", True) for i, shape in enumerate([(2, 3, 4), (1, 3, 4)])]
        y = function(*(t if leaves else t * 1 for t in inputs))
        first = paddle.grad((y * y * tensor(normal(2, 3, 4, seed=5), "float64")).sum(), inputs, create_graph=True)
        return paddle.grad(sum((grad * grad).sum() for grad in first), inputs)

    def ordinary(scores, mask):
        if op is nd.mask_add:
            return scores + mask
        powers = paddle.exp(scores * 0.5 + mask)
        return powers / powers.sum(-1, keepdim=True)

    options = {} if op is nd.mask_add else {"scale": 0.5}
    for grad, right in zip(gradients(lambda *t: op(*t, **options)), gradients(ordinary), strict=True):
        assert_close(grad, values(right))


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("shape", [(0, 2, 3), (2, 0, 3), (2, 2, 0)])
def test_zero_size(op, shape):
    scores, mask = tensor(np.zeros(shape), trainable=True), tensor(np.ones((1, 1, 1)), trainable=True)
    y = op(scores, mask, causal=True)
    y.sum().backward()
    assert (tuple(y.shape), tuple(scores.grad.shape), mask.grad.tolist()) == (shape, shape, [[[0]]])


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"mask": paddle.ones([4, 5], "bool")}, ValueError, r"ambiguous.*padding_mask=.*mask\[None, None\]"),
        ({"mask": paddle.ones([2, 5])}, ValueError, "ambiguous.*padding_mask="),
        ({"mask": paddle.ones([2, 4, 5])}, ValueError, "ambiguous"),
        ({"mask": paddle.ones([2, 2, 4, 5])}, ValueError, "mask of shape .* does not broadcast"),
        ({"mask": np.ones((4, 5))}, TypeError, "mask must be a paddle.Tensor"),
        ({"mask": paddle.ones([1, 1, 1, 5], "complex64")}, TypeError, "mask must have a bool, integer or float"),
        ({"padding_mask": paddle.ones([2, 4])}, ValueError, r"padding_mask must be \[batch, keys\], which is \[2, 5\]"),
        ({"padding_mask": paddle.ones([2, 1, 1, 5])}, ValueError, "padding_mask must be"),
        ({"causal": "no"}, TypeError, "causal must be True or False"),
        ({"scores": paddle.ones([5])}, ValueError, "scores must end in the axes"),
        ({"scores": paddle.ones([4, 5], "int32")}, TypeError, "scores must have one of the dtypes"),
    ],
)
def test_a_bad_argument_is_named(op, arguments, error, words):
    with pytest.raises(error, match=words):
        op(**{"scores": paddle.ones([2, 3, 4, 5]), **arguments})
    assert not nd.stats().fallbacks


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("shape", [[0, 2, 1, 3], [1, 0, 1, 3], [0, 3]])
def test_no_mask_is_ambiguous_for_empty_scores(op, shape):
    assert op(paddle.ones(shape), paddle.ones([1, 3])).shape == shape


@pytest.mark.parametrize("op", OPS)
def test_unallocated_scores_point_to_the_op_before(op):
    scores = paddle.ones([2, 4, 5])
    scores._clear_data()
    with pytest.raises(nd.UnallocatedTensorError, match=r"scores .* The op that produced it is at fault"):
        op(scores, paddle.ones([4, 5]))


def test_a_mask_add_kernel_that_makes_minus_infinity_is_caught(register):
    register(lambda scores, mask: scores + mask, op="mask_add")
    lowest = tensor([[-LARGEST["float32"], 1]])
    with pytest.warns(nd.DispatchWarning, match="-inf"):
        assert nd.mask_add(lowest, lowest).tolist() == [[-LARGEST["float32"], 2]]


def test_the_guard_does_not_accuse_a_plain_float32_softmax_of_left_padding(register):
    register(lambda scores, mask, scale: paddle.nn.functional.softmax(scores * scale + mask), op="masked_softmax")
    mask = np.zeros((6, 50))
    mask[0], mask[1], mask[:, :9] = -1e9, -1e4, -1e9
    nd.masked_softmax(tensor(normal(6, 50) * 9), tensor(mask), scale=0.3)
    assert nd.stats().calls == {("masked_softmax", "acme"): 1}


def test_a_softmax_that_is_wrong_for_one_remainder_of_the_keys_is_caught_there(register):
    def forward(scores, mask, scale):
        return paddle.nn.functional.softmax(scores + mask) * (2.0 if scores.shape[-1] % 4 else 1.0)

    register(forward, op="masked_softmax")
    nd.masked_softmax(paddle.zeros([1, 40]), paddle.zeros([1, 40]))
    with pytest.warns(nd.DispatchWarning, match="wrong values"):
        assert_close(nd.masked_softmax(paddle.zeros([1, 41]), paddle.zeros([1, 41])), [[1 / 41] * 41])
