import copy
from pathlib import Path

import numpy as np
import paddle
import pytest

import normdispatch as nd
from normdispatch.models import devices
from support.devices import run_on_device
from support.tensors import assert_close, normal, tensor, values

PROGRAMS = Path(__file__).with_name("programs")

pytestmark = pytest.mark.filterwarnings("ignore:When training, we now always track")

LAYERS = {
    "1d": (lambda: paddle.nn.BatchNorm1D(3, momentum=0.5), (6, 3)),
    "1d_last": (lambda: paddle.nn.BatchNorm1D(3, data_format="NLC"), (4, 2, 3)),
    "2d_global": (lambda: paddle.nn.BatchNorm2D(3, use_global_stats=True), (2, 3, 4, 5)),
    "2d_never_global": (lambda: paddle.nn.BatchNorm2D(3, epsilon=0.1, use_global_stats=False), (2, 3, 4, 5)),
    "3d_last": (lambda: paddle.nn.BatchNorm3D(3, data_format="NDHWC"), (2, 2, 4, 5, 3)),
    "legacy": (lambda: paddle.nn.BatchNorm(3, act="tanh"), (2, 3, 4, 5)),
    "legacy_last": (lambda: paddle.nn.BatchNorm(3, data_layout="NHWC"), (2, 4, 5, 3)),
    "legacy_global": (lambda: paddle.nn.BatchNorm(3, use_global_stats=True), (2, 3, 4, 5)),
    "legacy_trainable_statistics": (lambda: paddle.nn.BatchNorm(3, trainable_statistics=True), (2, 3, 4, 5)),
}


@pytest.mark.parametrize("kind", LAYERS)
def test_a_patched_layer_follows_the_stock_one_through_training_and_eval(kind):
    build, shape = LAYERS[kind]
    stock, patched = build(), build()
    assert [record.description for record in nd.patch(patched).patched] == ["nd.batch_norm"]
    for seed, mode in enumerate(["train", "train", "eval"]):
        for layer in (stock, patched):
            getattr(layer, mode)()
        x = tensor(normal(*shape, seed=seed) + 1)
        assert_close(patched(input=x), values(stock(input=x)))
        assert_close(patched._variance, values(stock._variance))
    assert sum(nd.stats().calls.get((f"batch_norm.{op}", "cpu"), 0) for op in ("training", "normalise")) == 3


def test_a_patched_layer_still_refuses_an_input_of_another_rank():
    layer = paddle.nn.BatchNorm2D(3)
    nd.patch(layer)
    with pytest.raises(ValueError, match="expected 4D input"):
        layer(paddle.ones([2, 3]))


def test_a_model_converted_for_gpus_runs_on_the_cpu_until_the_patch_is_undone():
    model = paddle.nn.SyncBatchNorm.convert_sync_batchnorm(paddle.nn.Sequential(paddle.nn.BatchNorm1D(1)))
    patch = nd.patch(model)
    assert_close(copy.deepcopy(model)(tensor([[1], [3]])), np.array([[-1], [1]]) / np.sqrt(1 + 1e-5))
    assert [record.description for record in patch.patched] == ["nd.sync_batch_norm"]
    patch.undo()
    with pytest.raises(RuntimeError, match="sync_batch_norm"):
        model(tensor([[1], [3]]))


def test_where_stock_is_faster_only_the_sync_layer_is_patched(monkeypatch):
    monkeypatch.setattr(devices, "FASTER_IN_STOCK", {"cpu"})
    patch = nd.patch(paddle.nn.Sequential(paddle.nn.BatchNorm2D(3), paddle.nn.SyncBatchNorm(3)))
    assert [record.name for record in patch.patched] == ["1"]
    assert "stock should be faster" in patch.skipped[0].reason


def test_resnet18_trains_with_the_stock_losses():
    """In float64: in float32, rounding flips a ReLU now and then, and any two runs drift apart."""
    paddle.seed(0)
    stock = paddle.vision.models.resnet18(num_classes=4)
    stock.to(dtype="float64")
    patched = copy.deepcopy(stock)
    assert len(nd.patch(patched).patched) == 20

    def losses(model):
        optimizer, history = paddle.optimizer.Momentum(1e-3, parameters=model.parameters()), []
        for _ in range(4):
            logits = model(tensor(normal(6, 3, 32, 32), "float64"))
            loss = paddle.nn.functional.cross_entropy(logits, tensor(np.arange(6) % 4, "int64"))
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()
            history.append(loss)
        model.eval()
        return paddle.stack([*history, model(tensor(normal(2, 3, 32, 32), "float64")).abs().mean()])

    expected = values(losses(stock))
    # Paddle's float64 kernel takes its epsilon and momentum in float32.
    assert_close(losses(patched), expected, scale=expected, rounded_to="float32")
    assert expected[3] < expected[0] / 2
    assert nd.stats().backward_calls["batch_norm.training", "cpu"] >= 80


def test_a_patched_model_trains_on_a_device_whose_kernels_are_wrong():
    """https://github.com/PaddlePaddle/PaddleCustomDevice/issues/610"""
    run_on_device(
        PROGRAMS / "train_sync_batch_norm.py", name="npu", faults="add:always=wrong,multiply:always=wrong", opaque=True
    )
