"""Failures that users of other RMSNorm kernels have reported, with answers worked out in float64."""

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute

import normdispatch as nd
from normdispatch._paddle.tensors import wrap_array
from normdispatch.dtypes import FLOATS
from normdispatch.verify.guard import readers
from support import kernels
from support.rms_norm import DX, X, Y
from support.tensors import assert_close, tensor, values


def test_the_base_case_is_the_published_one():
    assert Y.round(6).tolist() == [[0.848528, 1.131371]]
    assert DX.round(6).tolist() == [[0.045255, -0.033941]]


@pytest.mark.parametrize(
    "view",
    [
        lambda: tensor([[3, 4, 9, 9], [6, 8, 9, 9]])[:, :2],
        lambda: tensor([[3, 6], [4, 8]]).T,
        lambda: tensor([[4, 3], [8, 6]])[:, ::-1],
    ],
    ids=["slice", "transpose", "reversed"],
)
def test_strided_input(backend, view):
    """https://github.com/vllm-project/vllm/pull/17735"""
    for _ in range(2):
        x = view()
        strides = x.strides
        assert_close(nd.rms_norm(x, tensor([1, 1])), Y.repeat(2, 0))
        assert x.strides == strides
        assert not x.is_contiguous()


@pytest.mark.parametrize("wrapper", ["plain", "reentrant", "non_reentrant"])
@pytest.mark.parametrize("frozen", ["x", "weight"])
def test_one_frozen_input(backend, frozen, wrapper):
    """https://github.com/PaddlePaddle/Paddle/pull/78563"""
    x, weight = tensor(X, trainable=frozen != "x"), tensor([1, 1], trainable=frozen != "weight")
    if wrapper == "plain":
        y = nd.rms_norm(x, weight)
    else:
        options = {"use_reentrant": wrapper == "reentrant", "preserve_rng_state": False}
        y = recompute(lambda *inputs: nd.rms_norm(*inputs), x, weight, **options)
    y.backward()
    if frozen == "x":
        assert x.grad is None
        assert_close(weight.grad, Y[0])
    else:
        assert weight.grad is None
        assert_close(x.grad, DX, scale=[1 / 3.5] * 2)


def test_a_kernel_without_backward_still_trains(register):
    """https://github.com/huggingface/candle/issues/2168"""
    register(kernels.forward)
    x = tensor(X, trainable=True)
    nd.rms_norm(x, tensor([1, 1])).backward()
    assert_close(x.grad, DX, scale=[1 / 3.5] * 2)
    assert nd.stats().calls == {("rms_norm", "acme"): 1}


def test_float16_squares_do_not_overflow(backend):
    """https://github.com/pytorch/pytorch/pull/133085"""
    assert nd.rms_norm(tensor([[300, 400]], "float16")).tolist() == Y.astype(np.float16).tolist()


def test_weight_of_another_dtype(backend):
    """https://github.com/sgl-project/sglang/issues/32807"""
    weight = tensor([1, 2], trainable=True)
    y = nd.rms_norm(tensor(X, "bfloat16"), weight)
    y.backward()
    assert (y.dtype, weight.grad.dtype) == (paddle.bfloat16, paddle.float32)
    assert values(y).tolist() == [[0.84765625, 2.265625]]
    assert_close(weight.grad, Y[0])


def test_weight_offset_and_the_point_of_rounding(backend):
    """https://github.com/linkedin/Liger-Kernel/issues/74"""
    assert_close(nd.rms_norm(tensor(X), tensor([0, 0]), weight_offset=1), Y)
    x = tensor(X, "bfloat16")
    llama = nd.rms_norm(x, tensor([3, 3], "bfloat16"), round_to="bfloat16")
    gemma3 = nd.rms_norm(x, tensor([2, 2], "bfloat16"), weight_offset=1)
    assert values(llama).tolist() == [[2.546875, 3.40625]]
    assert values(gemma3).tolist() == [[2.546875, 3.390625]]


@pytest.mark.large
def test_more_than_two_to_the_31_elements():
    """https://github.com/linkedin/Liger-Kernel/issues/1483"""
    rows, width, step = 2**23 + 16, 256, 2**16
    bits = np.zeros((rows, width), np.uint16)
    bits[-1] = 0x3F80  # 1.0 in bfloat16
    with nd.use_backends("cpu"):
        y = nd.rms_norm(wrap_array(bits), tensor(np.ones(width), "bfloat16"))
    read = readers({"y": y})["y"].read
    assert (read((rows - 1) * width) == 1).all()
    for start in range(0, rows - 1, step):
        assert not read(start * width, min(start + step, rows - 1) * width).any()


def test_a_very_wide_row(backend):
    """https://github.com/PaddlePaddle/Paddle/pull/74055"""
    y = nd.rms_norm(paddle.ones([1, 262144]), paddle.ones([262144]))
    assert_close(y, np.full((1, 262144), 0.9999995))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(0, 4), (2, 0, 4), (3, 0)])
@pytest.mark.parametrize("frozen", [(), ("x", "residual"), ("weight",)], ids="+".join)
def test_zero_size(shape, dtype, frozen):
    """https://github.com/PaddlePaddle/Paddle/pull/78097"""
    shapes = {"x": shape, "residual": shape, "weight": shape[-1:]}
    inputs = {name: tensor(np.ones(size), dtype, name not in frozen) for name, size in shapes.items()}
    y, total = nd.add_rms_norm(**inputs)
    assert (tuple(y.shape), tuple(total.shape), y.dtype) == (shape, shape, inputs["x"].dtype)
    y.astype("float32").sum().backward()
    for name, given in inputs.items():
        if name in frozen:
            assert given.grad is None
        else:
            assert (given.grad.shape, given.grad.dtype) == (given.shape, given.dtype)
            assert not values(given.grad).any()
    assert not nd.stats().fallbacks
