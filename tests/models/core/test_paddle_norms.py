import copy
import pickle
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle import nn

import normdispatch as nd
from normdispatch.models import devices
from support.devices import run_on_device
from support.tensors import assert_close, normal, tensor, values

PROGRAMS = Path(__file__).with_name("programs")
EPSILON = 1e-3  # This is the largest that Paddle takes.
ABSENT = {"weight_attr": False, "bias_attr": False}

# Each has a layer, its input's shape, the shape in which `axes` hold one group, and the shape of its parameters.
LAYERS = {
    "layer": (lambda: nn.LayerNorm(6, EPSILON), (2, 3, 6), (2, 3, 6), (2,), (6,)),
    "layer_two_axes": (lambda: nn.LayerNorm([3, 6], EPSILON), (2, 3, 6), (2, 18), (1,), (3, 6)),
    "layer_no_weight": (lambda: nn.LayerNorm(6, EPSILON, weight_attr=False), (3, 6), (3, 6), (1,), (6,)),
    "layer_bare": (lambda: nn.LayerNorm(6, EPSILON, **ABSENT), (3, 6), (3, 6), (1,), (6,)),
    "group": (lambda: nn.GroupNorm(2, 6, EPSILON), (2, 6, 3, 5), (2, 2, 45), (2,), (6, 1, 1)),
    "group_last": (lambda: nn.GroupNorm(2, 6, EPSILON, data_format="NLC"), (2, 5, 6), (2, 5, 2, 3), (1, 3), (6,)),
    "group_bare": (lambda: nn.GroupNorm(2, 6, EPSILON, **ABSENT), (2, 6, 5), (2, 2, 15), (2,), (6, 1)),
    "instance_1d": (lambda: nn.InstanceNorm1D(3, EPSILON), (2, 3, 5), (2, 3, 5), (2,), (3, 1)),
    "instance_2d": (lambda: nn.InstanceNorm2D(3, EPSILON, data_format="NHWC"), (2, 3, 5, 3), (6, 15), (1,), (3, 1, 1)),
    "instance_3d_bare": (lambda: nn.InstanceNorm3D(3, EPSILON, **ABSENT), (2, 3, 2, 2, 5), (6, 20), (1,), ()),
}


def calls():
    return sum(nd.stats().calls.values())


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
@pytest.mark.parametrize("kind", LAYERS)
def test_a_patched_layer_computes_what_the_stock_one_does(kind, dtype):
    build, shape, grouped, axes, spread = LAYERS[kind]
    layer, x = build(), tensor(normal(*shape) + 1, dtype)
    groups = values(x).reshape(grouped)
    expected = (
        (groups - groups.mean(axes, keepdims=True)) / np.sqrt(groups.var(axes, keepdims=True) + EPSILON)
    ).reshape(shape)
    for seed, (name, parameter) in enumerate(layer.named_parameters(), 1):
        parameter.set_value(tensor(normal(*parameter.shape, seed=seed)))
        expected = (np.add if name == "bias" else np.multiply)(expected, values(parameter).reshape(spread))
    if dtype == "float32":
        assert_close(layer(x), expected)

    (record,) = nd.patch(layer).patched
    assert record.description == f"nd.{kind.partition('_')[0]}_norm"
    for patched in (layer, copy.deepcopy(layer)):
        y = patched(input=x)
        assert y.dtype == x.dtype
        assert_close(y, expected)
    assert calls() == 2


class Doubled(nn.LayerNorm):
    def forward(self, x):
        return 2 * super().forward(x)


def test_a_subclass_keeps_its_own_code_and_survives_pickling():
    layer = Doubled(2, 0.0, **ABSENT)  # Paddle 3.0 cannot pickle a parameter.
    nd.patch(layer)
    assert nd.patch(layer).patched[0].already_patched
    assert_close(pickle.loads(pickle.dumps(layer))(tensor([[1, 3]])), np.array([[-2.0, 2.0]]))
    assert calls() == 1


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.LayerNorm([2, 3]), "normalized_shape"),
        (nn.LayerNorm(3, **ABSENT), "normalized_shape"),
        (nn.InstanceNorm2D(2), "expected 4D input"),
    ],
)
def test_an_input_that_does_not_fit_gets_the_stock_error(layer, message):
    nd.patch(layer)
    with pytest.raises(ValueError, match=message):
        layer(paddle.ones([3, 2]))


def test_a_traced_layer_keeps_paddles_single_op():
    model = nn.Sequential(nn.LayerNorm(4), nn.GroupNorm(1, 2), nn.InstanceNorm1D(2))
    nd.patch(model)
    spec = paddle.static.InputSpec([None, 2, 4])
    program = str(paddle.jit.to_static(model, [spec], full_graph=True).forward.concrete_program.main_program)
    assert all(f"pd_op.{op}_norm" in program for op in ("layer", "group", "instance"))


def test_our_own_layers_are_not_reported():
    patch = nd.patch(nn.Sequential(nd.nn.LayerNorm(4), nd.nn.GroupNorm(2, 4), nd.nn.InstanceNorm(4), nd.nn.RMSNorm(4)))
    assert (patch.patched, patch.skipped) == ((), ())


def test_where_stock_is_faster_the_layers_are_left(monkeypatch):
    monkeypatch.setattr(devices, "FASTER_IN_STOCK", {"cpu"})
    patch = nd.patch(nn.Sequential(nn.LayerNorm(4), nn.LayerNorm(4, **ABSENT), nn.GroupNorm(2, 4)))
    assert ["stock should be faster" in it.reason for it in patch.skipped] == [True] * 3


def test_under_auto_cast_the_results_have_the_stock_dtypes():
    run_on_device(PROGRAMS / "norms_under_auto_cast.py", name="acme")
