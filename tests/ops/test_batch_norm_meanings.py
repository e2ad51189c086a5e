"""What batch norm means in one process, with the failures that users of other kernels have reported."""

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute

import normdispatch as nd
from normdispatch.autograd import attach
from normdispatch.ops.batch_norm.cases import Case
from normdispatch.testing.run import run_case
from support.batch_norm import STEPS
from support.tensors import assert_close, normal, tensor, values

UNIT = 1 / np.sqrt(1 + 1e-5)  # what [1, 3] is normalised to, give or take a sign


@pytest.fixture(params=["cpu", "composed"])
def backend(request):
    """The running statistics have only a composed form, so that stays allowed."""
    with nd.use_backends(request.param, "composed"):
        yield request.param
    # A step may have run on composed as well, under create_graph.
    assert all((op, request.param) in nd.stats().calls for op, _ in nd.stats().calls if op in STEPS)
    assert not nd.stats().fallbacks


def fresh(channels=1, dtype="float32"):
    return tensor(np.zeros(channels), dtype), tensor(np.ones(channels), dtype)


def test_sync_batch_norm_needs_no_other_rank_and_no_kernel_of_its_own(backend):
    """https://github.com/PaddlePaddle/Paddle/issues/55481"""
    x = tensor([[1], [3]])
    assert_close(nd.sync_batch_norm(x, *fresh(), training=True), [[-UNIT], [UNIT]])
    assert_close(nd.sync_batch_norm(x, *fresh()), [[UNIT], [3 * UNIT]])


def test_as_the_first_layer(backend):
    """https://github.com/PaddlePaddle/Paddle/issues/67182"""
    x, weight, bias = tensor([[1], [3]]), tensor([1], trainable=True), tensor([0], trainable=True)
    nd.sync_batch_norm(x, *fresh(), weight, bias, training=True).backward(tensor([[0], [1]]))
    assert_close(weight.grad, [UNIT])
    assert_close(bias.grad, [1])
    assert x.grad is None


def test_the_running_variance_is_the_biased_one(backend):
    """https://github.com/PaddlePaddle/Paddle/pull/68159"""
    mean, variance = fresh()
    nd.batch_norm(tensor(np.arange(12).reshape(2, 1, 2, 3)), mean, variance, training=True)
    assert_close(mean, [0.55])
    assert_close(variance, [2.0916667])


@pytest.mark.parametrize("step", ["moments", "normalise", "running"])
def test_a_failing_kernel_does_not_make_the_statistics_move_twice(register, step):
    """https://github.com/pytorch/pytorch/issues/96136"""
    features = ["no_weight", "no_bias"] if step == "normalise" else []
    register(lambda *arguments: 1 / 0, op=f"batch_norm.{step}", features=features)
    mean, variance = fresh()
    with pytest.warns(nd.DispatchWarning, match="ZeroDivisionError"):
        nd.batch_norm(tensor([[1], [3]]), mean, variance, training=True)
    assert_close(mean, [0.2])


def test_an_expanded_variance_is_refused_before_a_strided_mean_is_written():
    mean = tensor(np.zeros(4))[::2]
    variance = paddle.as_strided(tensor([1.0]), [2], [0])
    with pytest.raises(ValueError, match="expanded views"):
        nd.batch_norm(tensor([[1, 2], [3, 4]]), mean, variance, training=True)
    assert (mean.tolist(), variance.tolist()) == ([0, 0], [1, 1])


def test_a_call_that_fails_leaves_the_statistics_alone(register):
    register(lambda *arguments: 1 / 0, op="batch_norm.normalise", features=["no_weight", "no_bias"])
    nd.configure(strict=True)
    mean, variance = fresh()
    with pytest.raises(nd.KernelError):
        nd.batch_norm(tensor([[1], [3]]), mean, variance, training=True)
    assert (mean.item(), variance.item()) == (0, 1)


@pytest.mark.parametrize("reentrant", [True, False])
def test_recompute_counts_the_batch_once(backend, reentrant):
    layers, grads = [nd.nn.BatchNorm(3), nd.nn.BatchNorm(3)], []
    for layer, wrapper in zip(layers, (recompute, lambda layer, x, **_: layer(x)), strict=True):
        x = tensor(normal(5, 3), trainable=True)
        wrapper(layer, x, use_reentrant=reentrant, preserve_rng_state=False).backward(tensor(normal(5, 3, seed=1)))
        grads.append([x.grad.tolist(), layer.weight.grad.tolist(), layer._mean.tolist(), layer._variance.tolist()])
    assert grads[0] == grads[1]
    assert_close(layers[0]._mean, 0.1 * normal(5, 3).mean(0))


@pytest.mark.parametrize("layout", ["NCHW", "NHWC", "NC"])
def test_a_large_mean(backend, layout):
    columns = (1e4 + normal(1 << 20, 3)).astype(np.float32).astype(np.float64)
    right = (columns - columns.mean(0)) / np.sqrt(columns.var(0) + 1e-5)

    def arranged(array):
        images = array.reshape(16, 256, 256, 3)
        return {"NC": array, "NHWC": images, "NCHW": images.transpose(0, 3, 1, 2).copy()}[layout]

    y = nd.batch_norm(tensor(arranged(columns)), *fresh(3), training=True, data_format=layout)
    assert np.abs(values(y) - arranged(right)).max() < 1e-2


def test_the_guard_catches_a_variance_that_a_large_mean_has_spoilt(register):
    register(lambda x: (x.mean(0), (x * x).mean(0) - x.mean(0) * x.mean(0)), op="batch_norm.moments")
    with pytest.warns(nd.DispatchWarning, match="variance"):
        y = nd.batch_norm(tensor(1e4 + normal(64, 3)), *fresh(3), training=True)
    assert np.abs(values(y).std(0) - 1).max() < 1e-2


def test_one_value_per_channel_follows_the_formula_and_warns_once(backend):
    mean, variance = fresh(2)
    with pytest.warns(nd.DispatchWarning, match="one value per channel") as caught:
        results = [nd.batch_norm(tensor([[5, 6]]), mean, variance, None, tensor([1, 2]), True) for _ in range(2)]
    assert (results[1].tolist(), mean.tolist(), variance.tolist(), len(caught)) == ([[1, 2]], [0, 0], [1, 1], 1)


@pytest.mark.parametrize(
    ("training", "use_global_stats", "uses_batch"),
    [(True, None, True), (False, None, False), (True, True, False), (False, False, True)],
)
def test_use_global_stats(backend, training, use_global_stats, uses_batch):
    x, (mean, variance) = tensor([[1], [3]], trainable=True), fresh()
    y = nd.batch_norm(x, mean, variance, training=training, use_global_stats=use_global_stats)
    y.backward()
    assert_close(y, [[-UNIT], [UNIT]] if uses_batch else [[UNIT], [3 * UNIT]])
    assert_close(x.grad, [[0], [0]] if uses_batch else [[UNIT], [UNIT]], scale=[1, 1])
    assert_close(mean, [0.2 if uses_batch else 0])


def test_an_eval_backward_uses_the_statistics_of_its_forward(backend):
    layer, x = nd.nn.BatchNorm(1), tensor([[1], [30]], trainable=True)
    layer.eval()
    y = layer(x)
    layer.train()
    layer(x)
    y.backward()
    assert_close(x.grad, [[UNIT], [UNIT]])


@pytest.mark.parametrize("step", [1, 2], ids=["offset", "strided"])
def test_statistics_that_are_views_are_updated_in_place_and_nothing_else_is(backend, step):
    table = tensor(np.full(9, 1.0))
    x = tensor([[1, 3], [2, 6]]).T
    nd.batch_norm(x, table[1 : 1 + 2 * step : step], table[5 : 5 + 2 * step : step], training=True, momentum=0.5)
    expected = np.ones(9)
    expected[[1, 1 + step, 5, 5 + step]] = 1.5, 2.5, 1, 2.5
    assert_close(table, expected)
    assert not x.is_contiguous()


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("shape", [(0, 2), (3, 2, 0)])
def test_an_empty_batch(shape, training):
    x, weight, (mean, variance) = tensor(np.zeros(shape), trainable=True), tensor([1, 1], trainable=True), fresh(2)
    y = nd.batch_norm(x, mean, variance, weight, training=training)
    y.sum().backward()
    assert tuple(y.shape) == tuple(x.grad.shape) == shape
    assert (weight.grad.tolist(), mean.tolist(), variance.tolist()) == ([0, 0], [0, 0], [1, 1])


def ordinary(x, mean, variance, weight, bias, training):
    if training:
        mean = x.mean([0, 2])
        variance = ((x - mean[:, None]) * (x - mean[:, None])).mean([0, 2])
    return (x - mean[:, None]) * paddle.rsqrt(variance[:, None] + 1e-5) * weight[:, None] + bias[:, None]


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("frozen", [None, 0, 1])
def test_repeated_backward_subsets_and_the_second_order(backend, training, frozen):
    def gradients_of(function):
        inputs = [tensor(normal(*s, seed=i), "float64", i != frozen) for i, s in enumerate([(4, 3, 2), (3,), (3,)])]
        trainable = [t for t in inputs if not t.stop_gradient]
        y = function(inputs[0] * 1, *fresh(3, "float64"), *inputs[1:], training)
        loss = (y * y * y * tensor(normal(4, 3, 2, seed=5), "float64")).sum()
        subset = paddle.grad(loss, trainable[-1], retain_graph=True)
        loss.backward(retain_graph=True)
        sum((grad * grad).sum() for grad in paddle.grad(loss, trainable, create_graph=True)).backward()
        return [*subset, *(t.grad for t in trainable)]

    for grad, right in zip(gradients_of(nd.batch_norm), gradients_of(ordinary), strict=True):
        assert_close(grad, values(right))


def test_a_scope_governs_the_backward():
    with nd.use_backends("composed"):
        y = nd.batch_norm(tensor(normal(4, 2), trainable=True), *fresh(2), training=True)
    y.backward()
    assert {(op, "composed") for op in STEPS} < set(nd.stats().calls)


def test_one_entry_disables_every_step():
    nd.configure(disable="cpu:batch_norm")
    run_case(Case("any", (4, 2), "float32"))
    assert {served for _, served in nd.stats().calls} == {"composed"}


def test_a_release_that_fails_the_self_test_still_trains(monkeypatch):
    monkeypatch.setattr(attach, "_passed", False)
    with pytest.warns(nd.DispatchWarning, match="self-test"):
        run_case(Case("any", (4, 2, 3), "float32"))


@pytest.mark.parametrize("training", [True, False])
def test_explain_names_the_backend_and_changes_nothing(training):
    mean, variance = fresh()
    explanation = nd.explain(nd.batch_norm, tensor([[1], [3]]), mean, variance, training=training)
    assert (explanation.op, explanation.backend, mean.item()) == (
        "batch_norm.training" if training else STEPS[1],
        "cpu",
        0,
    )


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"running_mean": paddle.zeros([2])}, ValueError, r"running_mean must have shape \[3\]"),
        ({"running_var": paddle.zeros([4])}, ValueError, r"running_var must have shape \[3\]"),
        ({"running_var": None}, TypeError, "running_var must be a paddle.Tensor"),
        ({"weight": paddle.ones([1, 3])}, ValueError, r"weight must have shape \[3\]"),
        ({"data_format": " nhwc"}, ValueError, r"running_mean must have shape \[4\] .* channels last"),
        ({"data_format": "CHW"}, ValueError, "data_format must be one of NC, NCL"),
        ({"x": paddle.ones([3])}, ValueError, "x must have 2 to 5 axes"),
        ({"x": paddle.ones([2, 3], "int64")}, TypeError, "x must have one of the dtypes"),
        ({"momentum": 1.1}, ValueError, "momentum must be from 0 to 1"),
        ({"epsilon": -1}, ValueError, "epsilon"),
        ({"training": "yes"}, TypeError, "training must be True or False"),
        ({"group": [0, 1]}, TypeError, "group must be a paddle.distributed group"),
    ],
)
def test_a_bad_argument_is_named_and_changes_nothing(change, error, words):
    mean, variance = fresh(3)
    good = {"x": paddle.ones([2, 3, 4]), "running_mean": mean, "running_var": variance, "training": True}
    with pytest.raises(error, match=words):
        nd.sync_batch_norm(**{**good, **change})
    assert (mean.tolist(), variance.tolist(), nd.stats().calls) == ([0] * 3, [1] * 3, {})


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_statistics_reach_their_true_values(dtype):
    """Rounded at each step, they would stop where a hundredth of the distance is under half their spacing."""
    x, running = tensor([[1.0], [5.0]]), (tensor([0.0], dtype), tensor([1.0], dtype))
    for _ in range(1200):
        nd.batch_norm(x, *running, training=True, momentum=0.99)
    assert [values(it).item() for it in running] == [3, 4]
    running[0].set_value(tensor([103.0], dtype))
    nd.batch_norm(x, *running, training=True, momentum=0.5)
    assert [values(it).item() for it in running] == [53, 4]


def test_a_traced_graph_refuses_to_train_half_precision_statistics():
    def train(x, mean, variance):
        return nd.batch_norm(x, mean, variance, training=True)

    with pytest.raises(ValueError, match="keep them in float32"):
        paddle.jit.to_static(train, full_graph=True)(tensor([[1.0], [5.0]]), *fresh(dtype="bfloat16"))
