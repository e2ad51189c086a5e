"""LayerNorm, GroupNorm, InstanceNorm and the gate, against answers that owe nothing to our references."""

import numpy as np
import paddle
import pytest

import normdispatch as nd
from normdispatch.dtypes import FLOATS, round_values
from support.tensors import assert_close, normal, tensor, values


@pytest.fixture(autouse=True)
def on_one_backend(backend):
    yield
    assert {served for _, served in nd.stats().calls} <= {backend}


def one_row(x):
    return nd.layer_norm(x.reshape([1, -1])).reshape(x.shape)


def one_group(x):
    return nd.group_norm(x.reshape([1, 2, -1]), 1).reshape(x.shape)


def one_group_last(x):
    return nd.group_norm(x.reshape([1, -1, 2]), 1, data_format="NLC").reshape(x.shape)


@pytest.mark.parametrize("norm", [one_row, one_group, one_group_last])
def test_the_variance_does_not_cancel(norm):
    """https://github.com/pytorch/pytorch/issues/51102 and https://github.com/PaddlePaddle/Paddle/issues/16654"""
    assert_close(norm(tensor(10000 + np.array([0, 1, 2, 5]))), [-1.069043, -0.534522, 0, 1.603565])
    assert not values(norm(paddle.full([512, 512], 0.7))).any()


def test_one_parameter_without_the_other():
    """https://github.com/PaddlePaddle/Paddle/pull/20506"""
    x, grad = (tensor(np.reshape(it, (1, 2, 1, 2)), trainable=True) for it in ([1, 2, 4, 9], [1, -2, 3, 0.5]))
    bias, weight = tensor([0.5, -1], trainable=True), tensor([2, 3], trainable=True)
    nd.group_norm(x, 1, bias=bias).backward(grad.detach())
    assert_close(x.grad.flatten(), [0.211315, -0.791896, 0.770551, -0.189970])
    assert_close(bias.grad, [-1, 3.5])
    nd.instance_norm(x.detach(), weight).backward(grad.detach())
    assert_close(weight.grad, [-2.999940, -2.499998])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("parameters", [None, "float32"])
def test_half_precision(dtype, parameters):
    """https://github.com/PaddlePaddle/Paddle/issues/54951"""
    x = tensor([[1, 2, 4, 300]], dtype)
    weight, bias = tensor([1, 2, 3, 4], parameters or dtype), tensor([0.5] * 4, parameters or dtype)
    right = round_values(np.array([[-0.087674, -0.659832, -1.193200, 7.427960]]), dtype).tolist()
    for y in (nd.layer_norm(x, weight, bias), nd.group_norm(x, 1, weight, bias)):
        assert (y.dtype, values(y).tolist()) == (x.dtype, right)


def test_channels_last():
    """https://github.com/pytorch/pytorch/issues/72341"""
    y = nd.instance_norm(tensor(np.reshape([1, 10, 2, 30, 4, 20, 9, 60], (1, 2, 2, 2))), data_format=" nhwc ")
    assert_close(y.flatten(), [-0.973328, -1.069045, -0.648885, 0, 0, -0.534522, 1.622213, 1.603567])


@pytest.mark.parametrize("dtype", FLOATS)
def test_one_value_gives_the_bias(dtype):
    x, weight, bias = tensor(100 * normal(3, 2), dtype), tensor([2, 3], dtype), tensor([0.5, -1], dtype)
    assert values(nd.instance_norm(x, weight, bias)).tolist() == [[0.5, -1]] * 3
    assert values(nd.layer_norm(x[:, :1], weight[:1], bias[:1])).tolist() == [[0.5]] * 3


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("width", [7, 100, 4096])
@pytest.mark.parametrize("norm", [nd.rms_norm, nd.layer_norm, lambda x: nd.rms_norm(x, gate=x)], ids=range(3))
def test_on_the_cpu_backend_a_rows_bits_do_not_depend_on_its_batch(norm, width, dtype):
    """https://github.com/vllm-project/vllm/pull/48997"""
    rows = normal(300, width)
    whole = values(norm(tensor(rows, dtype)))
    for part in (slice(0, 1), slice(5, 8), slice(17, 300)):
        np.testing.assert_array_equal(values(norm(tensor(rows[part], dtype))), whole[part])


def standardised(x, axes):
    centred = x - x.mean(axes, keepdim=True)
    return centred * paddle.rsqrt((centred * centred).mean(axes, keepdim=True) + 1e-5)


def silu(x):
    return x / (1 + paddle.exp(-x))


ORDINARY = {
    "add_layer_norm": (
        lambda x, other, w, b: paddle.multiply(*nd.add_layer_norm(x, other, w, b, weight_offset=1)),
        lambda x, other, w, b: (standardised(x + other, [2]) * (w + 1) + b) * (x + other),
    ),
    "gate": (
        lambda x, other, w, b: nd.rms_norm(x, w, 1e-5, bias=b, gate=other),
        lambda x, other, w, b: (x * paddle.rsqrt((x * x).mean(-1, keepdim=True) + 1e-5) * w + b) * silu(other),
    ),
    "group_norm": (
        lambda x, other, w, b: nd.group_norm(x * other, 2, w, b, data_format="NLC", activation="SiLU"),
        lambda x, other, w, b: silu(standardised((x * other).reshape([2, 3, 2, 2]), [1, 3]).reshape(x.shape) * w + b),
    ),
}


@pytest.mark.parametrize("op", ORDINARY)
def test_values_and_two_orders_of_gradients_are_those_of_ordinary_ops(op):
    def run(function):
        shapes = (2, 3, 4), (2, 3, 4), (4,), (4,)
        inputs = [tensor(normal(*shape, seed=seed), "float64", True) for seed, shape in enumerate(shapes)]
        y = function(*inputs)
        plain = paddle.grad((y * y).sum(), inputs, retain_graph=True)
        first = paddle.grad((y * y).sum(), inputs, create_graph=True)
        return [y, *plain, *paddle.grad(sum((it * it).sum() for it in first), inputs)]

    for found, right in zip(*map(run, ORDINARY[op]), strict=True):
        # Paddle's own float64 ops take some constants in float32.
        assert_close(found, values(right), rounded_to="float32")


def test_several_normalised_axes():
    x, weight = tensor(normal(2, 3, 4)), tensor(normal(3, 4, seed=1))
    right = values(standardised(x.astype("float64"), [1, 2])) * values(weight)
    assert_close(nd.layer_norm(x, weight, begin_norm_axis=1), right)
    gated = nd.rms_norm(x.flatten(1), weight.flatten(), gate=x.flatten(1)).reshape(x.shape)
    assert nd.rms_norm(x, weight, begin_norm_axis=-2, gate=x).tolist() == gated.tolist()


def test_an_older_kernel_gets_no_gate(register, backend):
    register(lambda *arguments: 1 / 0, features=["no_weight", "bias", "residual", "mixed_dtypes"])
    with nd.use_backends("acme", backend):
        explanation = nd.explain(nd.rms_norm, paddle.ones([2, 4]), gate=paddle.ones([2, 4]))
    assert dict(explanation.candidates)["acme"] == "does not declare the feature gate"


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: nd.group_norm(x, 4), "num_groups must be positive and divide the 6 channels"),
        (lambda x: nd.group_norm(x, 0), "num_groups must be positive"),
        (lambda x: [nd.group_norm(x, groups) for groups in (2, 2.0)], "num_groups must be an integer"),
        (lambda x: nd.group_norm(x, 2, paddle.ones([2])), r"weight must have shape \[6\]"),
        (lambda x: nd.instance_norm(x, None, paddle.ones([6]), data_format="NLC"), r"bias must have shape \[4\]"),
        (lambda x: nd.group_norm(x, 2, data_format="CHW"), "data_format must be one of"),
        (lambda x: nd.group_norm(x, 2, activation="relu"), "activation must be None or 'silu'"),
        (lambda x: nd.instance_norm(x.flatten()), "x must have 2 to 5 axes"),
        (lambda x: nd.layer_norm(x, None, paddle.ones([6])), r"bias must have shape \[4\]"),
        (lambda x: nd.add_layer_norm(x, x[:1]), "residual must have shape"),
        (lambda x: nd.rms_norm(x, gate=x[0]), "gate must have shape"),
    ],
)
def test_a_bad_argument_is_named(call, words):
    with pytest.raises((ValueError, TypeError), match=words):
        call(paddle.ones([2, 6, 4]))
