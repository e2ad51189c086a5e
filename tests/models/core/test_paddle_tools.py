"""What works on a stock model works on a patched one."""

import abc
import copy
import functools
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.amp.auto_cast import amp_initialize
from paddle.distributed.fleet.utils import recompute, sequence_parallel_utils
from paddle.quantization import QAT, QuantConfig
from paddle.quantization.imperative.fuse_utils import fuse_layers
from paddle.quantization.quanters import FakeQuanterWithAbsMaxObserver

import normdispatch as nd
from models.accuracy import StockRun
from models.comparing import random_tensor
from models.core.mixed import SHAPE, Mixed, assert_our_ops_ran, images, output_and_gradients
from models.saving import run_without_normdispatch
from support.ranks import run_ranks

both_tracers = pytest.mark.parametrize("full_graph", [True, False], ids=["ast", "sot"])
with_flops = pytest.mark.skipif(
    np.lib.NumpyVersion(np.__version__) >= "2.4.0", reason="paddle.flops raises on this NumPy"
)


def patched(model):
    assert nd.patch(model).skipped == ()
    return model


def evaluating(model):
    model.eval()
    return model


def output(model):
    return model(images())


@both_tracers
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
def test_to_static(full_graph, training):
    model, run = (Mixed(), output_and_gradients) if training else (evaluating(Mixed()), output)
    stock = StockRun(model, run)
    stock.assert_matches(run(paddle.jit.to_static(patched(model), full_graph=full_graph)))


def test_to_static_with_hooks_which_make_sot_read_each_forward():
    model = Mixed()
    stock = StockRun(model, output_and_gradients)
    for layer in patched(model).sublayers():
        layer.register_forward_post_hook(lambda layer, inputs, y: y)
    stock.assert_matches(output_and_gradients(paddle.jit.to_static(model, full_graph=False)))


@both_tracers
@pytest.mark.parametrize("name", ["batch_norm", "instance_norm", "group_norm", "layer_norm", "attention"])
def test_to_static_of_one_layer(full_graph, name):
    def run(layer):
        return layer(random_tensor([2, 8, 16] if name == "attention" else [2, 8, 3, 16]))

    layer = getattr(Mixed(), name)
    stock = StockRun(layer, run)
    stock.assert_matches(run(paddle.jit.to_static(patched(layer), full_graph=full_graph)))


def test_the_default_to_static_of_a_resnet_in_eval_mode():
    def run(model):
        return model(random_tensor([1, 3, 32, 32]))

    paddle.seed(0)
    model = evaluating(paddle.vision.models.resnet18(num_classes=10))
    stock = StockRun(model, run)
    stock.assert_matches(run(paddle.jit.to_static(patched(model))))


def test_a_saved_model_runs_in_the_predictor_and_without_normdispatch(tmp_path):
    model, prefix = evaluating(Mixed()), tmp_path / "model"
    stock = StockRun(model, output)
    paddle.jit.save(patched(model), str(prefix), input_spec=[paddle.static.InputSpec([None, *SHAPE[1:]])])
    stock.assert_matches(run_without_normdispatch(prefix, images()))
    config = paddle.inference.Config(f"{prefix}.json", f"{prefix}.pdiparams")
    stock.assert_matches(paddle.inference.create_predictor(config).run([images()])[0])
    stock.assert_matches(output(model))
    assert_our_ops_ran()


@with_flops
def test_flops_counts_a_batch_norm():
    model = nn.Sequential(nn.Conv2D(3, 4, 1, bias_attr=False), nn.BatchNorm2D(4))
    assert paddle.flops(patched(model), [1, 3, 8, 8]) == 1280


@with_flops
def test_flops_finds_the_users_counters():
    def count(layer, x, y):
        layer.total_ops += 1000

    counters = dict.fromkeys([nn.LayerNorm, nn.GroupNorm, nn.InstanceNorm2D], count)
    stock, ours = (paddle.flops(it, SHAPE, custom_ops=counters) for it in (Mixed(), patched(Mixed())))
    assert ours == stock == paddle.flops(Mixed(), SHAPE) + 3000
    assert_our_ops_ran()


def test_summary_prints_the_same_table(capsys):
    def table(model):
        return paddle.summary(model, input=images()), capsys.readouterr().out

    model = Mixed()
    assert table(model) == table(patched(model))
    assert_our_ops_ran()


def test_fuse_layers():
    model = Mixed()
    output(model)  # This moves the running statistics.
    stock = StockRun(evaluating(model), output)
    fused = fuse_layers(patched(model), [["conv", "batch_norm"]])
    assert not isinstance(fused.batch_norm, nn.BatchNorm2D)
    stock.assert_matches(output(fused))


def test_quantisation_finds_a_layer_by_its_type():
    def layers_after_quantising(model):
        config = QuantConfig(activation=None, weight=None)
        config.add_type_config([nn.LayerNorm, nn.BatchNorm2D], activation=FakeQuanterWithAbsMaxObserver())
        return [name for name, _ in QAT(config).quantize(model).named_sublayers()]

    assert layers_after_quantising(patched(Mixed())) == layers_after_quantising(Mixed())
    assert len(layers_after_quantising(Mixed())) > len(Mixed().sublayers())


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("excluded", [None, nn.GroupNorm])
def test_amp_keeps_the_same_parameters_in_float32(dtype, excluded):
    def dtypes(model):
        amp_initialize([model], dtype, excluded)  # This is the work of `decorate`, which does nothing on a CPU.
        return {name: it.dtype for name, it in model.named_parameters()}

    expected = dtypes(Mixed())
    assert len(set(expected.values())) == 2
    assert dtypes(patched(Mixed())) == expected


@pytest.mark.parametrize("reentrant", [True, False])
def test_recompute(reentrant):
    model = Mixed()
    stock = StockRun(model, output_and_gradients)
    stock.assert_matches(output_and_gradients(patched(model), functools.partial(recompute, use_reentrant=reentrant)))
    assert_our_ops_ran(times=2)


def test_recompute_without_reentry_keeps_the_strides_of_a_layers_input():
    def call(layer, x):
        return recompute(lambda x: layer((2 * x).transpose([0, 2, 1, 3])), x, use_reentrant=False)

    layer = nn.LayerNorm(SHAPE[-1])
    stock = StockRun(layer, functools.partial(output_and_gradients, call=call))
    stock.assert_matches(output_and_gradients(patched(layer), call))


def test_sequence_parallel_marks_stay_on_the_weights():
    model = Mixed()
    sequence_parallel_utils.mark_as_sequence_parallel_parameter(weight := model.layer_norm.weight)
    arrived = []
    weight.register_hook(lambda grad: arrived.append(grad.numpy()))
    found = output_and_gradients(patched(model))
    assert model.layer_norm.weight is weight
    assert sequence_parallel_utils.is_sequence_parallel_parameter(weight)
    assert np.array_equal(*arrived, found["layer_norm.weight"].numpy())


def test_a_patched_class_equals_its_stock_class_and_no_other():
    class Abstract(nn.BatchNorm2D, abc.ABC):
        pass

    for cls in nn.BatchNorm2D, Abstract:
        ours = type(copy.deepcopy(patched(cls(4))))
        assert ours is not cls
        assert (ours == cls, cls == ours, ours != cls, {cls: 1}[ours]) == (True, True, False, 1)
        assert ours not in (nn.BatchNorm1D, None, type("Child", (ours,), {}))
    assert ours != nn.BatchNorm2D


@pytest.mark.parametrize(
    "strategy", ["data", *(pytest.param(it, marks=pytest.mark.large) for it in ("sharding", "tensor"))]
)
def test_parallel_training_on_two_ranks(strategy):
    ranks = run_ranks(Path(__file__).with_name("programs") / "train_in_parallel.py", 2, arguments=[strategy])
    assert all("matched" in rank.stdout for rank in ranks)
