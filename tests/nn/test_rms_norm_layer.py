import copy

import paddle
import pytest

import normdispatch as nd
from support.rms_norm import X, Y
from support.tensors import assert_close, tensor


@pytest.mark.parametrize(
    ("options", "keys"),
    [
        ({}, ["weight"]),
        ({"bias_attr": True}, ["weight", "bias"]),
        ({"weight_attr": False}, []),
        ({"weight_attr": False, "bias_attr": None}, ["bias"]),
        ({"weight_offset": 1.0}, ["weight"]),
    ],
)
def test_a_new_layer_only_normalises_and_trains_what_it_has(backend, options, keys):
    layer = copy.deepcopy(nd.nn.RMSNorm(2, **options))
    y = layer(tensor(X, trainable=True))
    y.backward()
    assert list(layer.state_dict()) == keys
    assert_close(y, Y)
    for key in keys:
        assert_close(getattr(layer, key).grad, Y[0] if key == "weight" else [1, 1])


def test_a_param_attr_is_obeyed():
    attr = paddle.ParamAttr(initializer=paddle.nn.initializer.Constant(2.0), trainable=False)
    layer = nd.nn.RMSNorm(2, weight_attr=attr)
    assert layer.weight.stop_gradient
    assert_close(layer(tensor(X)), 2 * Y)


def test_several_axes_a_residual_and_a_dtype():
    layer = nd.nn.RMSNorm([1, 2], dtype="bfloat16")
    y, total = layer(tensor([[[1, 2]]]), tensor([[[2, 2]]]))
    assert (layer.weight.dtype, list(layer.weight.shape)) == (paddle.bfloat16, [1, 2])
    assert_close(y, [Y])
    assert_close(total, [X])


@pytest.mark.parametrize("weight_attr", [None, False])
def test_an_input_of_another_width_is_refused(weight_attr):
    with pytest.raises(ValueError, match=r"shape \[1, 2\]"):
        nd.nn.RMSNorm(3, weight_attr=weight_attr)(tensor(X))


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"normalized_shape": 0}, ValueError),
        ({"normalized_shape": "8"}, TypeError),
        ({"epsilon": -1}, ValueError),
        ({"dtype": "int32"}, TypeError),
    ],
)
def test_a_bad_option_is_refused_when_the_layer_is_built(options, error):
    with pytest.raises(error, match=next(iter(options))):
        nd.nn.RMSNorm(**{"normalized_shape": 2, **options})
