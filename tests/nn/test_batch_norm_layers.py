import copy
import pickle
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle.static import InputSpec

import normdispatch as nd
from models.accuracy import StockRun
from models.comparing import random_tensor
from models.saving import run_without_normdispatch
from support.devices import run_on_device
from support.tensors import assert_close, normal, tensor, values

PROGRAMS = Path(__file__).with_name("programs")

pytestmark = pytest.mark.filterwarnings("ignore:When training, we now always track")


def randomised(layer):
    for seed, parameter in enumerate(layer.parameters()):
        parameter.set_value(tensor(1 + 0.2 * normal(*parameter.shape, seed=seed)))
    return layer


def state(layer):
    return {name: value.tolist() for name, value in layer.state_dict().items()}


@pytest.mark.parametrize("options", [{}, {"bias_attr": False}, {"weight_attr": False}], ids=str)
@pytest.mark.parametrize(
    ("ours", "paddles"), [(nd.nn.BatchNorm, paddle.nn.BatchNorm2D), (nd.nn.SyncBatchNorm, paddle.nn.SyncBatchNorm)]
)
def test_state_dicts_load_to_and_from_paddles_layers(ours, paddles, options, tmp_path):
    for source, target in ((ours, paddles), (paddles, ours)):
        saved, loaded = randomised(source(3, **options)), target(3, **options)
        paddle.save(saved.state_dict(), str(tmp_path / "state"))
        assert loaded.set_state_dict(paddle.load(str(tmp_path / "state"))) == ([], [])
        assert state(loaded) == state(saved)
        assert all(p.stop_gradient == saved.state_dict()[name].stop_gradient for name, p in loaded.named_parameters())


@pytest.mark.parametrize("ours", [nd.nn.BatchNorm, nd.nn.SyncBatchNorm])
@pytest.mark.parametrize("data_format", ["NCHW", "NHWC"])
def test_a_layer_follows_paddles_through_training_and_eval(ours, data_format):
    options = {"momentum": 0.7, "epsilon": 1e-2, "data_format": data_format}
    layers = randomised(ours(3, **options)), randomised(paddle.nn.BatchNorm2D(3, **options))
    for mode in ("train", "train", "eval"):
        for layer in layers:
            getattr(layer, mode)()
        outputs = [layer(tensor(normal(4, 3, 3, 3))) for layer in layers]
        assert_close(outputs[0], values(outputs[1]))
        assert_close(layers[0]._variance, values(layers[1]._variance))


def test_code_that_looks_for_paddles_layers_finds_ours():
    converted = nd.nn.convert_sync_batchnorm(paddle.nn.BatchNorm2D(3))
    assert isinstance(converted, paddle.nn.SyncBatchNorm)
    assert type(paddle.nn.SyncBatchNorm.convert_sync_batchnorm(nd.nn.BatchNorm(3))) is paddle.nn.SyncBatchNorm


def test_a_weight_trains_without_a_bias():
    layer = nd.nn.BatchNorm(1, bias_attr=False)
    layer(tensor([[1], [3]])).backward(tensor([[0], [1]]))
    assert_close(layer.weight.grad, [1 / np.sqrt(1 + 1e-5)])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_statistics_are_float32_under_a_half_default_dtype(dtype):
    paddle.set_default_dtype(dtype)
    try:
        layer = nd.nn.BatchNorm(2)
    finally:
        paddle.set_default_dtype("float32")
    assert layer(tensor(normal(4, 2), dtype)).dtype == getattr(paddle, dtype)
    assert {parameter.dtype for parameter in layer.parameters()} == {paddle.float32}


def test_amp_o2_leaves_the_statistics_float32():
    """On a plug-in device, since AMP does nothing on the CPU."""
    run_on_device(PROGRAMS / "amp_o2.py", name="sycl", opaque=True)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"num_features": 0}, ValueError),
        ({"num_features": 2.0}, TypeError),
        ({"momentum": 2}, ValueError),
        ({"data_format": "HW"}, ValueError),
        ({"group": 0}, TypeError),
    ],
)
def test_a_bad_option_is_refused_when_the_layer_is_built(options, error):
    with pytest.raises(error, match=next(iter(options))):
        nd.nn.SyncBatchNorm(**{"num_features": 2, **options})


class WithRelu(paddle.nn.BatchNorm1D):
    def forward(self, x):
        return paddle.nn.functional.relu(super().forward(x))


class Bypasses(paddle.nn.BatchNorm1D):
    def forward(self, x):
        return x


def assorted_model():
    layers = [
        paddle.nn.BatchNorm1D(3, bias_attr=False),
        paddle.nn.BatchNorm1D(3, use_global_stats=True),
        paddle.nn.BatchNorm1D(3, momentum=0.5),
        nd.nn.BatchNorm(3),
        WithRelu(3),
        paddle.nn.BatchNorm(3, act="tanh"),
    ]
    model = randomised(paddle.nn.Sequential(*layers))
    model[2].eval()
    return model


@pytest.mark.parametrize("patched_first", [False, True])
def test_conversion_keeps_objects_modes_hooks_and_behaviour(patched_first, monkeypatch):
    def run(model):
        return {"output": model(random_tensor([64, 3])), **model.state_dict()}

    model, seen = assorted_model(), []
    stock = StockRun(model, run)
    model[0].register_forward_post_hook(lambda *_: seen.append("hook"))
    parameters, layers = model.parameters(), model.sublayers()
    patch = nd.patch(model if patched_first else paddle.nn.Identity())
    assert nd.nn.convert_sync_batchnorm(model) is model
    patch.undo()
    nd.patch(model).undo()
    assert list(map(id, model.parameters() + model.sublayers())) == list(map(id, parameters + layers))
    assert [isinstance(layer, nd.nn.SyncBatchNorm) for layer in model] == [True] * 4 + [False] * 2

    monkeypatch.setattr("normdispatch.ops.batch_norm.op.channel_to", lambda group: seen.append("sync"))
    stock.assert_matches(run(model))
    assert seen == ["sync", "hook", "sync", "sync", "sync"]


def test_a_converted_model_can_be_copied_and_pickled():
    model = nd.nn.convert_sync_batchnorm(assorted_model())
    twins = [copy.deepcopy(model)]
    if not paddle.__version__.startswith(("3.0.", "3.1.", "3.2.")):  # which cannot pickle any parameter
        twins.append(pickle.loads(pickle.dumps(model)))
    for twin in twins:
        assert [type(layer) for layer in twin] == [type(layer) for layer in model]


def test_a_layer_that_cannot_be_converted_is_named_and_nothing_changes():
    model = paddle.nn.Sequential(paddle.nn.BatchNorm1D(3), Bypasses(3))
    with pytest.raises(ValueError, match="cannot convert 1, a Bypasses"):
        nd.nn.convert_sync_batchnorm(model)
    assert type(model[0]) is paddle.nn.BatchNorm1D


def eager_in_paddles_ops(model, run):
    """Traced code runs Paddle's ops, so it is not held to the accuracy of our own kernels."""
    with nd.use_backends("composed"):
        return StockRun(model, run)


@pytest.mark.parametrize("full_graph", [True, False], ids=["ast", "sot"])
def test_training_under_to_static_matches_eager(full_graph):
    def run(model):
        for seed in range(2):
            model(random_tensor([6, 3, 2], seed=seed)).backward(random_tensor([6, 3, 2], seed=5))
        gradients = paddle.concat([model[0].weight.grad, model[2].bias.grad])
        return {"gradients": gradients, "mean": model[0]._mean, "variance": model[2]._variance}

    layers = nd.nn.BatchNorm(3, bias_attr=False), paddle.nn.Tanh(), nd.nn.SyncBatchNorm(3)
    model = randomised(paddle.nn.Sequential(*layers))
    eager = eager_in_paddles_ops(model, run)
    eager.assert_matches(run(paddle.jit.to_static(model, full_graph=full_graph)))


def test_an_exported_model_holds_only_stock_ops_and_loads_on_the_cpu_without_us(tmp_path):
    """https://github.com/PaddlePaddle/PaddleX/issues/2553"""
    model = paddle.nn.Sequential(randomised(paddle.nn.SyncBatchNorm(3)), assorted_model(), nd.nn.SyncBatchNorm(3))
    nd.patch(model)
    nd.nn.convert_sync_batchnorm(model[1])
    model.eval()
    eager = eager_in_paddles_ops(model, lambda model: model(random_tensor([64, 3])))
    paddle.jit.save(model, str(tmp_path / "model"), input_spec=[InputSpec([None, 3], "float32")])
    eager.assert_matches(run_without_normdispatch(tmp_path / "model", random_tensor([64, 3])))
    program = paddle.jit.load(str(tmp_path / "model")).program()
    assert "pd_op.batch_norm" in str(program)
    assert "pd_op.sync_batch_norm_" not in [op.name() for op in program.global_block().ops]
