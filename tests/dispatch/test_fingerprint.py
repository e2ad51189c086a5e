import itertools

import paddle
import pytest

from normdispatch._paddle import tensors
from support.tensors import tensor

TWINS = [tensors.fingerprint, tensors.python_fingerprint]


def test_the_native_twin_is_in_use():
    assert tensors.fingerprint is not tensors.python_fingerprint


def distinct_arguments():
    square = paddle.ones([2, 2])
    return [
        *(square.astype(dtype) for dtype in ("float32", "float16", "bfloat16", "bool", "int8", "uint8")),
        *(paddle.ones(shape) for shape in ([], [4], [2, 2, 1], [1, 4])),
        square.T,
        tensor([[1, 1], [1, 1]], trainable=True),
        (square,),
        (square, None),
        (None, square),
        (paddle.ones([2]), square),
        (square, paddle.ones([2])),
    ]


@pytest.mark.parametrize("fingerprint", TWINS, ids=["native", "python"])
def test_arguments_share_a_fingerprint_only_if_they_are_alike(fingerprint):
    for (i, first), (j, second) in itertools.product(enumerate(distinct_arguments()), enumerate(distinct_arguments())):
        assert fingerprint(first)
        assert (fingerprint(first) == fingerprint(second)) == (i == j)


@pytest.mark.parametrize("fingerprint", TWINS, ids=["native", "python"])
def test_only_dense_tensors_with_data_have_one(fingerprint):
    cleared = paddle.ones([2])
    cleared._clear()
    for value in (None, 3, [paddle.ones([2])], cleared, paddle.ones([2]).to_sparse_coo(1), (paddle.ones([2]), cleared)):
        assert fingerprint(value) is None
