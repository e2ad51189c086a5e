"""Paddle's own ops are right on a device whose kernels are not."""

import importlib
import os
import pickle

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed.fleet.utils import recompute
from paddle.nn import functional as F

import normdispatch as nd
from normdispatch.verify.tolerances import tolerance
from support.devices import BROKEN_MATMUL, device_environment
from support.own_process import own_process
from support.tensors import normal, tensor, values

FAULTS = (
    f"{BROKEN_MATMUL},matmul:large=off,gelu:always=off,exp:past1000=raises,sqrt:later=wrong,sigmoid:later=unallocated,"
    "relu:always=zeros,tanh:never=none,tanh_grad:always=negated,sgd:always=off10,layer_norm:never=none,"
    "layer_norm_grad:rank3=off10,dropout:always=nan,scale:never=none,contiguous:always=wrong,strided_copy:always=wrong,"
    "fill:always=nan,softmax:large=off,add:large=off,rsqrt:never=none"
)
pytestmark = [
    own_process(lambda _: device_environment("acme", FAULTS, opaque=True)),
    pytest.mark.usefixtures("enabled", "without_substitutes"),
]
quietly = pytest.mark.filterwarnings("ignore::normdispatch.DispatchWarning")


def assert_right(actual, expected, dtype="float32"):
    assert str(actual.place) == "Place(acme:0)"
    np.testing.assert_allclose(values(actual), expected, rtol=0, atol=tolerance(dtype).guard * np.abs(expected).max())


def served(name):
    stats = nd.stats()
    return {
        backend: count
        for (op, backend), count in (stats.calls | stats.backward_calls).items()
        if op == f"paddle.{name}"
    }


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def standardised(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


def on_both_devices(function):
    paddle.set_device("cpu")
    try:
        expected = [values(it) for it in function()]
    finally:
        paddle.set_device("acme")
    for actual, right in zip(function(), expected, strict=True):
        assert_right(actual, right)


def test_only_the_faulty_class_of_call_leaves_the_device():
    a, b = normal(2, 3, 4, 5), normal(2, 3, 5, 4, seed=1)
    message = r"kernel of paddle.matmul \(float32 \[2, 3, 4, 5\], \[2, 3, 5, 4\] on acme:0\) returned an unallocated"
    with pytest.warns(nd.DispatchWarning, match=message) as caught:
        results = [tensor(a[index]) @ tensor(b[index]) for index in [..., ..., 0, (0, 0), (0, 0)]]
    assert len(caught) == 1
    for result, index in zip(results, [..., ..., 0, (0, 0), (0, 0)], strict=True):
        assert_right(result, (a @ b)[index])
    assert served("matmul") == {"host": 3, "device": 2}
    assert [(it.op, it.backend, it.phase) for it in nd.stats().fallbacks] == [
        ("paddle.matmul", "device", "forward")
    ] * 2


@pytest.mark.parametrize(
    ("function", "right", "size", "reason"),
    [
        (paddle.exp, np.exp, 2000, "raised .*failed to launch"),
        (F.relu, lambda x: np.maximum(x, 0), 8, "returned zeros"),
        (
            lambda x: F.gelu(x, True),
            lambda x: x / 2 * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x**3))),
            8,
            "wrong values",
        ),
        (lambda x: paddle.scale(x, 2, 3), lambda x: 2 * x + 3, 8, "was written for another Paddle"),
    ],
)
def test_the_call_that_shows_a_fault_gets_the_right_result(function, right, size, reason):
    with pytest.warns(nd.DispatchWarning, match=reason):
        result = function(tensor(normal(size)))
    assert_right(result, right(normal(size)))


@quietly
def test_a_kernel_that_goes_wrong_later_is_caught():
    results = [values(paddle.sqrt(tensor([4, 9]))).tolist() for _ in range(60)]
    assert results[:20] == results[40:] == [[2, 3]] * 20
    assert all(values(F.sigmoid(tensor([0]))) == 0.5 for _ in range(60))
    assert served("sigmoid") == {"device": 20, "host": 40}


@quietly
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_half_type_runs_on_the_device_through_float32_and_is_guarded_there(dtype):
    x = tensor(normal(16, 64), dtype)
    assert_right(paddle.tanh(x), np.tanh(values(x)), dtype)
    assert served("tanh") == {"device.float32": 1, "device": 1}
    assert paddle.tanh(x).dtype == x.dtype
    F.gelu(x)
    assert served("gelu") == {"device.float32": 1, "host": 1}
    assert_right(x.cos(), np.cos(values(x)), dtype)


@quietly
def test_a_faulty_gradient_falls_back_alone():
    paddle.tanh(x := tensor(normal(8), trainable=True)).backward(tensor(np.ones(8)))
    assert_right(x.grad, 1 - np.tanh(normal(8)) ** 2)
    assert (served("tanh"), served("tanh_grad")) == ({"device": 1}, {"host": 1})


def train_layer_norm(*shape, frozen=()):
    inputs = [tensor(normal(*it, seed=seed), trainable=seed not in frozen) for seed, it in enumerate([shape, [6], [6]])]
    (y := F.layer_norm(inputs[0], 6, *inputs[1:])).backward(tensor(normal(*shape, seed=3)))
    return [y, *(it.grad for it in inputs if not it.stop_gradient)]


@quietly
def test_the_cpu_never_gets_what_the_devices_forward_has_saved():
    """The device saves 1/std, and only its gradient of rank 3 is faulty."""
    for _ in range(2):
        on_both_devices(lambda: train_layer_norm(2, 4, 6))
    assert (served("layer_norm"), served("layer_norm_grad")) == ({"device": 1, "host": 1}, {"host": 2})
    on_both_devices(lambda: train_layer_norm(4, 6))
    assert (served("layer_norm")["device"], served("layer_norm_grad")["device"]) == (2, 1)


@pytest.mark.parametrize("frozen", [(0,), (1,), (1, 2)])
def test_a_gradient_that_cannot_leave_an_output_out_gets_a_scratch_one(frozen):
    on_both_devices(lambda: train_layer_norm(4, 6, frozen=frozen))
    assert served("layer_norm_grad") == {"device": 1}


@quietly
@pytest.mark.parametrize("shape", [[8], [600, 500]], ids=str)
def test_a_parameter_moves_once_and_by_the_right_step(shape):
    weight = paddle.base.framework.EagerParamBase.from_tensor(tensor(normal(*shape)))
    weight.stop_gradient, optimizer = False, paddle.optimizer.SGD(1e-3, parameters=[weight])
    for _ in range(2):
        weight.grad = tensor(normal(*shape, seed=1))
        optimizer.step()
    np.testing.assert_allclose(values(weight), normal(*shape) - 2e-3 * normal(*shape, seed=1), atol=1e-6)
    assert served("sgd") == {"host": 2}


@quietly
def test_a_large_call_is_checked_on_a_part():
    a, b = normal(300, 700), normal(700, 400, seed=1)
    assert_right(tensor(a) @ tensor(b), a @ b)
    assert_right(F.softmax(tensor(a)), softmax(a))
    assert_right(tensor(a) + tensor(a[0]), a + a[0])
    assert [served(it) for it in ("matmul", "softmax", "add")] == [{"host": 1}] * 3


def test_a_call_that_is_too_large_to_check_is_reported():
    x = tensor(np.ones((2100, 4096), np.float32))
    with pytest.warns(nd.DispatchWarning, match=r"paddle.layer_norm \(float32 \[2100, 4096\].* is too large to check"):
        F.layer_norm(x, 4096, x[0], x[0])
    assert served("layer_norm") == {"device.unchecked": 1}


@quietly
def test_views_work_with_wrong_kernels_for_them():
    def views():
        x = tensor(normal(4, 6), trainable=True)
        y = x * 1
        y[:, 1:5:2].add_(y[:, :2])
        y.T[0].fill_(2)
        (y[::-1, 2:].T * y[:, 2:].T).sum().backward()
        return y, y.T.contiguous(), x.grad, y.unfold(1, 2, 2).contiguous()

    on_both_devices(views)
    assert all("host" in served(it) for it in ("contiguous", "strided_copy", "fill"))


@quietly
def test_a_random_kernel_that_gives_nan_is_replaced_and_recompute_replays_it():
    x = tensor(np.ones(1000), trainable=True)
    (y := recompute(nn.Dropout(0.5), x)).backward(tensor(np.ones(1000)))
    assert set(values(y)) == {0, 2}
    np.testing.assert_array_equal(values(x.grad), values(y))


def test_a_bad_call_raises_its_own_error_and_blames_nobody():
    """The CPU's own kernels for a half type are guarded too."""
    with pytest.raises((IndexError, ValueError), match="index"):
        paddle.gather(tensor([1, 2], "bfloat16").cpu(), paddle.to_tensor([9]).cpu())
    assert not nd.stats().fallbacks


def test_strict_mode_raises():
    nd.configure(strict=True)
    with pytest.raises(RuntimeError, match=r"paddle.relu \(float32 \[8\] on acme:0\) returned zeros"):
        F.relu(tensor(normal(8)))


def test_a_disabled_kernel_never_runs():
    nd.configure(disable="cpu, Device:paddle.relu, device:paddle.layer_norm")
    assert_right(F.relu(tensor(normal(8))), np.maximum(normal(8), 0))
    on_both_devices(lambda: train_layer_norm(4, 6))
    assert [served(it) for it in ("relu", "layer_norm", "layer_norm_grad")] == [{"host": 1}] * 3
    with pytest.raises(nd.SettingError, match=r"paddle\.relu"):
        nd.configure(disable="device:paddle.rellu")
    assert "device:paddle.relu" in nd.settings().disable


def test_without_checks_only_the_structure_is_watched():
    nd.configure(verify="off")
    assert not values(F.relu(tensor(np.ones(8)))).any()
    with pytest.warns(nd.DispatchWarning, match="unallocated"):
        result = tensor(np.ones((1, 1, 2, 2))) @ tensor(np.ones((1, 1, 2, 2)))
    assert_right(result, np.full((1, 1, 2, 2), 2))


def test_a_capture_reads_no_value_and_takes_no_unchecked_call():
    native, x = importlib.import_module("normdispatch.table._table"), tensor(normal(8))
    paddle.tanh(x)
    native.set_capturing(True)
    try:
        for _ in range(9):
            paddle.tanh(x)
        with pytest.raises(RuntimeError, match="run it once before"):
            F.relu(x)
    finally:
        native.set_capturing(False)
    assert served("tanh") == {"device": 10}


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.weight = self.create_parameter([6, 6], default_initializer=nn.initializer.Assign(normal(6, 6)))

    def forward(self, x):
        return paddle.tanh(F.gelu(x @ x.transpose([0, 2, 1]) @ x) @ self.weight / 9)


@quietly
def test_a_static_program_trains():
    def train():
        net, x = Net(), tensor(normal(2, 4, 6), trainable=True)
        (y := paddle.jit.to_static(net, full_graph=True)(x)).backward(tensor(normal(2, 4, 6, seed=1)))
        return [it.to(x.place) for it in (y, x.grad, net.weight.grad)]  # A missing kernel leaves its result on the CPU.

    on_both_devices(train)
    assert {"paddle.matmul", "paddle.tanh_grad"} <= {it.op for it in nd.stats().fallbacks}


@quietly
def test_a_predictor_is_right_and_outlives_undo(tmp_path, enabled):
    class Activations(Net):
        def forward(self, x):
            return F.gelu(paddle.tanh(x @ self.weight))

    paddle.jit.save(Activations(), path := str(tmp_path / "net"), [paddle.static.InputSpec([None, 6])])
    config = paddle.inference.Config(f"{path}.json", f"{path}.pdiparams")
    config.enable_custom_device("acme")
    config.disable_glog_info()
    predictor = paddle.inference.create_predictor(config)
    expected = values(F.gelu(tensor(np.tanh(normal(4, 6) @ normal(6, 6))).cpu()))
    for _ in range(3):
        assert_right(predictor.run([tensor(normal(4, 6))])[0], expected)
    assert served("gelu") == {"host": 4}  # One call is the plain predictor's.
    enabled.undo()
    assert_right(predictor.run([tensor(normal(4, 6))])[0], 1.05 * expected)


@quietly
def test_a_forked_child_keeps_the_guard():
    reading, writing = os.pipe()
    if not (child := os.fork()):
        os.write(writing, pickle.dumps(values(F.relu(tensor([1, -1]))).tolist()))
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert pickle.loads(os.read(reading, 1000)) == [1, 0]
