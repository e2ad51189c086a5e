"""LayerNorm, GroupNorm and InstanceNorm take the place of Paddle's layers."""

import copy
import pickle

import numpy as np
import paddle
import pytest

import normdispatch as nd
from support.tensors import assert_close, normal, tensor, values

SHAPE = 2, 6, 4, 5
PAIRS = {
    "layer": (nd.nn.LayerNorm, paddle.nn.LayerNorm, (5,), {}),
    "layer over two axes": (nd.nn.LayerNorm, paddle.nn.LayerNorm, ([4, 5], 2**-10), {"bias_attr": False}),
    "group": (nd.nn.GroupNorm, paddle.nn.GroupNorm, (3, 6), {}),
    "group last": (nd.nn.GroupNorm, paddle.nn.GroupNorm, (1, 5, 0.25), {"data_format": "NHWC"}),
    "instance": (nd.nn.InstanceNorm, paddle.nn.InstanceNorm2D, (6, 0.25), {}),
    "plain instance": (nd.nn.InstanceNorm, paddle.nn.InstanceNorm2D, (6,), {"weight_attr": False, "bias_attr": False}),
}


def step(layer, dtype="float32"):
    x = tensor(normal(*SHAPE), dtype, trainable=True)
    y = layer(x)
    y.backward(tensor(normal(*SHAPE, seed=1), dtype))
    return [y, x.grad, *(parameter.grad for parameter in layer.parameters())]


@pytest.fixture(params=PAIRS)
def layers(request):
    ours, stock, arguments, keywords = PAIRS[request.param]
    ours, stock = ours(*arguments, **keywords), stock(*arguments, **keywords)
    assert {k: v.tolist() for k, v in ours.state_dict().items()} == {
        k: v.tolist() for k, v in stock.state_dict().items()
    }
    stock.set_state_dict({name: tensor(normal(*it.shape, seed=2)) for name, it in stock.state_dict().items()})
    assert ours.set_state_dict(stock.state_dict()) == ([], [])
    return ours, stock


def test_a_layer_matches_paddles_in_float64(layers):
    ours, stock = layers
    stock.to(dtype="float64")
    for found, right in zip(step(ours), step(stock, "float64"), strict=True):
        assert_close(found, values(right))
    assert isinstance(ours, type(stock).__base__ if isinstance(ours, nd.nn.InstanceNorm) else type(stock))
    assert repr(ours).partition("(")[2] == repr(stock).partition("(")[2]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_exported_layer_holds_stock_ops_and_takes_any_batch(layers, tmp_path):
    layer, x = layers[0], tensor(normal(*SHAPE))
    expected = values(layer(x))
    nd.reset_stats()
    paddle.jit.save(copy.deepcopy(layer), str(tmp_path / "model"), [paddle.static.InputSpec([None, *SHAPE[1:]])])
    assert {backend for _, backend in nd.stats().calls} == {"composed"}
    assert_close(paddle.jit.load(str(tmp_path / "model"))(x), expected)


@pytest.mark.parametrize("full_graph", [True, False], ids=["ast", "sot"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_traced_layer_trains(layers, full_graph):
    traced = paddle.jit.to_static(copy.deepcopy(layers[0]), full_graph=full_graph)
    for found, right in zip(step(traced), step(layers[0]), strict=True):
        assert_close(found, values(right))


def test_the_arguments_of_later_paddle_releases():
    assert list(nd.nn.LayerNorm(4, bias=False, eps=0.5).state_dict()) == ["weight"]
    assert not nd.nn.LayerNorm(4, elementwise_affine=False).parameters()
    assert not nd.nn.GroupNorm(2, 4, affine=False).parameters()
    assert nd.nn.GroupNorm(2, 4, dtype="bfloat16", device="cpu").weight.dtype == paddle.bfloat16


def test_a_residual_and_an_activation():
    x, layer = tensor([[0, 3]]), pickle.loads(pickle.dumps(nd.nn.GroupNorm(1, 2, 0, affine=False, activation="silu")))
    assert_close(layer(x), [[-1 / (1 + np.e), 1 / (1 + 1 / np.e)]])
    y, total = nd.nn.LayerNorm(2, 0)(x, x)
    assert (y.tolist(), total.tolist()) == ([[-1, 1]], [[0, 6]])


def test_a_flat_weight_does_not_hide_a_wrong_shape():
    with pytest.raises(ValueError, match=r"must end in the axes \[4, 5\]"):
        nd.nn.LayerNorm([4, 5])(paddle.ones([2, 5, 4]))


def test_absent_parameters_do_not_hide_the_wrong_channels():
    with pytest.raises(ValueError, match="x must have 4 channels"):
        nd.nn.GroupNorm(2, 4, affine=False)(paddle.ones([2, 6, 3]))
