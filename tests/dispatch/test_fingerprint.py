import itertools

import paddle
import pytest

from normdispatch._paddle import tensors
from normdispatch.dtypes import FLOATS
from support.tensors import tensor

TWINS = [tensors.fingerprint, tensors._compiled("_speedups")[1], tensors.python_fingerprint]


def test_the_native_twin_is_in_use():
    assert tensors.fingerprint is not tensors.python_fingerprint


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_tensor_from_the_host_allocator_is_an_ordinary_one(dtype):
    empty_like, *arguments = tensors.host_allocator(dtype)
    result = empty_like(paddle.ones([3, 2]).T, *arguments)
    assert tensors.fingerprint(result) == tensors.fingerprint(paddle.ones([2, 3], dtype))
    assert (type(result), result.place.is_cpu_place(), result.numpy().shape) == (paddle.Tensor, True, (2, 3))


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


@pytest.mark.parametrize("fingerprint", TWINS, ids=["fastest", "by getters", "python"])
def test_arguments_share_a_fingerprint_only_if_they_are_alike(fingerprint):
    for (i, first), (j, second) in itertools.product(enumerate(distinct_arguments()), enumerate(distinct_arguments())):
        assert fingerprint(first)
        assert (fingerprint(first) == fingerprint(second)) == (i == j)


@pytest.mark.parametrize("fingerprint", TWINS, ids=["fastest", "by getters", "python"])
def test_only_dense_tensors_with_data_have_one(fingerprint):
    cleared = paddle.ones([2])
    cleared._clear()
    for value in (None, 3, [paddle.ones([2])], cleared, paddle.ones([2]).to_sparse_coo(1), (paddle.ones([2]), cleared)):
        assert fingerprint(value) is None
