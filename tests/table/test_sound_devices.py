"""No false alarms, on a device that is asynchronous, rounds as TF32 does, sums backwards, and saves 1/std."""

import threading

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed.fleet.utils import recompute
from paddle.nn import functional as F

import normdispatch as nd
from support.devices import SOUND_KERNELS, device_environment
from support.own_process import own_process
from support.tensors import normal, tensor, values

unlike_a_cpu = own_process(
    lambda _: device_environment("acme", SOUND_KERNELS, True) | {"TEST_DEVICE_UNLIKE_A_CPU": "1"}
)
without_kernels = own_process(lambda _: device_environment("bare", opaque=True))
pytestmark = pytest.mark.usefixtures("enabled", "without_substitutes")


def block(rows, width, size, seed, dtype="float32"):
    shapes = [rows, width], [width, width], [width], [width]
    x, matrix, weight, bias = (tensor(normal(*it, seed=seed + index), dtype, True) for index, it in enumerate(shapes))
    mask = tensor(np.where(normal(rows, width, seed=seed) > 1, -1e4, 0), dtype)
    hidden = F.layer_norm((x * size + size) @ matrix, width, weight, bias)
    result = F.softmax(F.gelu(hidden) + mask) * paddle.tanh(hidden) / paddle.sqrt(paddle.exp(F.sigmoid(hidden)))
    result.backward(tensor(normal(rows, width), dtype))
    return [values(it) for it in (result, x.grad, matrix.grad, weight.grad)]


@unlike_a_cpu
def test_no_kernel_is_accused():
    nd.configure(verify="always")
    random = np.random.default_rng(0)
    for seed in range(150):
        rows, width = random.choice([1, 2, 7, 40]), random.choice([2, 5, 16, 130])
        block(
            rows, width, 10 ** random.uniform(-3, 2), seed, random.choice(["float32", "float32", "float16", "bfloat16"])
        )
    block(700, 400, 1, 0)
    stats = nd.stats()
    assert not stats.fallbacks
    assert stats.calls["paddle.matmul", "device"] == stats.backward_calls["paddle.layer_norm_grad", "device"] == 151


@unlike_a_cpu
def test_the_results_have_stocks_bits(enabled):
    checked, trusted = [block(7, 16, 1, 0) for _ in range(9)][::8]
    enabled.undo()
    for stock, *ours in zip(block(7, 16, 1, 0), checked, trusted, strict=True):
        np.testing.assert_array_equal(ours, [stock, stock])


@without_kernels
def test_recompute_replays_a_dropout_that_the_device_lacks():
    x = tensor(np.ones(1000), trainable=True)
    (y := recompute(nn.Dropout(0.5), x)).backward(tensor(np.ones(1000)))
    assert 400 < np.count_nonzero(values(y)) < 600
    np.testing.assert_array_equal(values(x.grad), values(y))


@without_kernels
def test_random_kernels_follow_the_devices_generator():
    state = paddle.get_rng_state()
    first, second = values(paddle.randn([5])), values(paddle.randn([5]))
    paddle.set_rng_state(state)
    assert values(paddle.randn([5])).tolist() == first.tolist() != second.tolist()


@without_kernels
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64"])
def test_views_work_without_their_kernels(dtype):
    expected = np.arange(24).reshape(4, 6)
    x = tensor(expected, dtype)
    x[:, :2].add_(x[:, 4:])
    expected[:, :2] += expected[:, 4:]
    np.testing.assert_array_equal(values(x), expected)
    np.testing.assert_array_equal(values(x[::-1, 1::2].T.contiguous()), expected[::-1, 1::2].T)


@without_kernels
def test_threads_share_the_guard():
    def work(seed):
        x = tensor(normal(4, 6, seed=seed), "bfloat16")
        results[seed] = all(np.array_equal(values(x.T.contiguous()), values(x).T) for _ in range(200))

    results = {}
    threads = [threading.Thread(target=work, args=[seed]) for seed in range(4)]
    for step in threading.Thread.start, threading.Thread.join:
        list(map(step, threads))
    assert list(results.values()) == [True] * 4
    assert nd.stats().calls["paddle.contiguous", "host"] >= 800
