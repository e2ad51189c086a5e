"""Checks that run on every rank. The first argument names the function to run."""

import copy
import json
import os
import sys
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.distributed import fleet

import normdispatch as nd
from models.accuracy import StockRun
from support.on_ranks import RANK, check_against_one_process, counted_collectives, statistics_of
from support.tensors import assert_close, normal, tensor, values


def whole_batch(splits):
    for batches in json.loads(splits):
        for dtype in ("float32", "float64", "float16", "bfloat16"):
            check_against_one_process(batches, dtype=dtype, last=dtype == "float16")
        check_against_one_process(batches, frozen=["x"])  # as the first layer
        check_against_one_process(batches, centre=1e4)
        # Ranks freeze different inputs, and one of them all.
        check_against_one_process(batches, frozen=[["weight"], ["x", "weight", "bias"], ["x"]][RANK])
    for channels in (1, 700, 5, 3000):
        check_against_one_process(batches, channels)
    assert {backend for op, backend in nd.stats().calls if op == "batch_norm.sums"} >= {"cpu"}
    assert not nd.stats().fallbacks


def uneven_and_empty_batches():
    def step(rows):
        layer, x = nd.nn.SyncBatchNorm(1), tensor(np.reshape(rows, (-1, 1)), trainable=True)
        y = layer(x)
        (y[:1] if RANK == 0 and rows else y * 0).sum().backward()
        return layer, values(y).ravel(), values(x.grad).ravel()

    layer, y, dx = step([[0], [2, 4, 6]][RANK])
    assert np.abs(y - [[-1.341639], [-0.447213, 0.447213, 1.341639]][RANK]).max() < 1e-6
    assert np.abs(dx - [[0.134164], [-0.178885, -0.044721, 0.089442]][RANK]).max() < 1e-6
    assert_close(layer._mean, [0.3])
    assert_close(layer._variance, [1.4])

    layer, y, dx = step([[], [1, 3]][RANK])
    assert y.round(6).tolist() == [[], [-0.999995, 0.999995]][RANK]
    assert dx.size == y.size

    layer, y, dx = step([])
    assert statistics_of(layer) == [[0], [1]]
    assert layer.weight.grad.tolist() == layer.bias.grad.tolist() == [0]


def new_groups(*members):
    """They get a store of their own, since a gloo group may else read the addresses that the whole job left there."""
    port = int(os.environ["PADDLE_TRAINER_ENDPOINTS"].rpartition(":")[2])
    store = paddle.base.core.TCPStore("127.0.0.1", port, RANK == 0, dist.get_world_size())
    with mock.patch.object(dist.collective, "_default_store", store):
        return [dist.new_group(it) for it in members]


def subgroups_and_failing_kernels():
    pair, alone = new_groups([0, 2], [1])
    check_against_one_process((4,) if RANK == 1 else (2, 5), group=alone if RANK == 1 else pair)
    layer = copy.deepcopy(nd.nn.SyncBatchNorm(1, group=pair))
    if RANK == 1:
        with pytest.raises(ValueError, match=r"group has the ranks .0, 2., and this is rank 1"):
            layer(tensor([[1], [3]]))
    else:
        assert_close(layer(tensor([[RANK]])), [[(RANK - 1) / np.sqrt(1 + 1e-5)]])

    if RANK == 1:
        for op in ("moments", "normalise", "sums", "input_gradient"):

            def wrong(x, *rest, op=op):
                return (x.mean([0, 2]) + 1, x.mean([0, 2])) if op in ("moments", "sums") else x * 0

            nd.register(nd.Kernel(f"batch_norm.{op}", backend="acme", devices="cpu", dtypes="float32", forward=wrong))
    check_against_one_process((2, 3, 4))
    assert len(nd.stats().fallbacks) == (4 if RANK == 1 else 0)


def collectives_per_step():
    model = paddle.nn.Sequential(nd.nn.SyncBatchNorm(3), paddle.nn.Linear(3, 300), nd.nn.SyncBatchNorm(300))

    def collectives(trainable):
        with counted_collectives() as sizes:
            model(tensor(normal(4, 3, seed=RANK), trainable=trainable)).backward()
        return sizes

    assert len(collectives(True)) == 5  # the first sight of a wider layer costs one more
    assert collectives(True) == [80 + 8 * 300] * 4
    assert len(collectives(False)) == 3  # no rank needs the first layer's input gradient
    model.eval()
    assert collectives(True) == []


def converted_model(wrapper):
    def train(model, rows, scale):
        optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
        if scale != 1 and wrapper == "fleet":
            fleet.init(is_collective=True)
            model, optimizer = fleet.distributed_model(model), fleet.distributed_optimizer(optimizer)
        elif scale != 1:
            model = paddle.DataParallel(model)
        for step in range(4):
            x, target = tensor(normal(7, 3, 5, 5, seed=step)[rows]), tensor(normal(7, 6, 3, 3, seed=9)[rows])
            x, target = x.astype("float32"), target.astype("float32")  # The float64 run widens these.
            ((model(x) * target).sum() * scale / 100).backward()
            optimizer.step()
            optimizer.clear_grad()
        return {"the state": paddle.concat([it.flatten() for it in model.state_dict().values()])}

    paddle.seed(0)
    layers = nd.nn.BatchNorm(3), paddle.nn.Conv2D(3, 6, 3, bias_attr=False), nd.nn.BatchNorm(6), paddle.nn.Tanh()
    alone = paddle.nn.Sequential(*layers)
    together = nd.nn.convert_sync_batchnorm(copy.deepcopy(alone))
    one_process = StockRun(alone, lambda model: train(model, slice(None), 1))
    # The loss is doubled because DataParallel averages over the two ranks.
    one_process.assert_matches(train(together, [slice(0, 2), slice(2, 7)][RANK], 2))


def second_order():
    def gradient(function, rows):
        x, weight = tensor(normal(7, 3)[rows], "float64", True), tensor([1, 2, 3], "float64")
        y = function(x, tensor([0] * 3, "float64"), tensor([1] * 3, "float64"), weight, training=True)
        (first,) = paddle.grad((y * y * y).sum(), x, create_graph=True)
        return paddle.grad((first * first).sum(), x)[0]

    rows = [slice(0, 2), slice(2, 7)][RANK]
    whole = values(gradient(nd.batch_norm, slice(None)))
    assert_close(gradient(nd.sync_batch_norm, rows), whole[rows], np.full(whole[rows].shape, np.abs(whole).max()))


def out_of_step():
    narrow, twin, wide = nd.nn.SyncBatchNorm(3), nd.nn.SyncBatchNorm(3), nd.nn.SyncBatchNorm(5000)

    def forward(layer, dtype="float32"):
        return layer(tensor(normal(4, layer._num_features, seed=RANK), dtype, trainable=True))

    def clash(actions, words):
        before = statistics_of(narrow, twin, wide)
        with pytest.raises(OSError, match=words):
            actions[RANK]()
        assert statistics_of(narrow, twin, wide) == before

    first, second = forward(narrow), forward(twin)
    skipped = "(?s)out of step.*rank 0: the forward of call 3.*rank 1: the backward of call 2"
    clash([lambda: forward(narrow), lambda: second.backward(retain_graph=True)], skipped)
    clash([first.backward, second.backward], "(?s)backward of call 1.*backward of call 2")
    clash([lambda: forward(narrow), lambda: forward(wide)], "(?s)with 3 channels.*with 5000 channels")
    clash([lambda: forward(narrow), lambda: forward(twin)], "(?s)first seen in call 1.*first seen in call 2")
    clash([lambda: forward(narrow), lambda: forward(nd.nn.SyncBatchNorm(3))], "(?s)first seen in call 1.*new layer")
    clash([lambda: forward(narrow), lambda: forward(narrow, "float64")], "differ in dtype")
    clash([lambda: forward(narrow), paddle.no_grad()(lambda: forward(narrow))], "others run under no_grad")
    check_against_one_process((2, 3))


def new_layers_in_another_order():
    x = tensor(normal(4, 3, seed=RANK))
    layers = [nd.nn.SyncBatchNorm(3) for _ in range(2)][:: 1 - 2 * RANK]
    with pytest.warns(nd.DispatchWarning, match="has another name on some other rank"):
        layers[0](x)
    with pytest.raises(nd.SyncError, match="out of step"):
        layers[1](x)

    (group,) = new_groups([0, 1])
    _further_model = [nd.nn.SyncBatchNorm(3) for _ in range(7 * RANK)]
    layers = [nd.nn.SyncBatchNorm(3, group=group) for _ in range(12)]
    for layer in [*layers[::2], *layers[::-1]]:
        layer(x)


def parallel_branches():
    def branch(units, activations):
        layers = [part for _ in range(units) for part in (nd.nn.SyncBatchNorm(3), paddle.nn.Tanh())]
        return paddle.nn.Sequential(*layers, *(paddle.nn.Tanh() for _ in range(activations)))

    with counted_collectives() as sizes:
        for oddity in ("empty", "frozen"):
            for depth in range(16):
                branches = paddle.nn.LayerList([branch(2, 0), branch(1, depth)])
                for parameter in branches.parameters() if RANK == 0 and oddity == "frozen" else []:
                    parameter.stop_gradient = True
                x = tensor(normal(0 if RANK == 0 and oddity == "empty" else 4, 3), trainable=True)
                (branches[0](x) + branches[1](x)).sum().backward()
    assert len(sizes) == 2 * 16 * 6


def skipped_backward():
    layer = nd.nn.SyncBatchNorm(3)
    model = paddle.DataParallel(paddle.nn.Sequential(paddle.nn.Linear(3, 3), layer))
    y = model(tensor(normal(4, 3, seed=RANK)))
    before = statistics_of(layer)
    with pytest.raises(OSError, match="out of step"):
        y.backward() if RANK else model(tensor(normal(4, 3)))
    assert statistics_of(layer) == before


def dying_rank(phase):
    layer = nd.nn.SyncBatchNorm(3)
    x = tensor(normal(4, 3, seed=RANK), trainable=True)
    y = layer(x)
    before = statistics_of(layer)
    dist.barrier()
    if RANK == 2:
        os._exit(9)
    with pytest.raises(OSError, match=f"lost contact with another rank during the {phase}"):
        layer(x) if phase == "forward" else y.backward()
    assert statistics_of(layer) == before


def plug_in_device():
    paddle.set_device(f"sycl:{RANK}")
    for batches in [(2, 5), (0, 3)]:
        check_against_one_process(batches)
    layer = nd.nn.SyncBatchNorm(1)
    y = layer(tensor([[RANK]], trainable=True))
    y.backward()
    assert {str(t.place) for t in (y, layer.weight.grad, layer._mean, layer._variance)} == {f"Place(sycl:{RANK})"}


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
