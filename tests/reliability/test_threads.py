"""Many threads at once through the dispatcher, from their very first calls."""

import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import paddle
import pytest

import normdispatch as nd
from normdispatch.testing.run import run_case
from support import kernels
from support.tensors import assert_close, normal, tensor, values
from support.workload import cases

THREADS = 8


@pytest.fixture
def race():
    """Runs work(index) on every thread, all starting together and taking very short turns."""
    interval, start = sys.getswitchinterval(), threading.Barrier(THREADS)

    def run(work):
        with ThreadPoolExecutor(THREADS) as pool:
            return list(pool.map(lambda index: (start.wait(60), work(index))[1], range(THREADS)))

    sys.setswitchinterval(1e-5)
    yield run
    sys.setswitchinterval(interval)


@pytest.mark.parametrize("backend", ["cpu", "composed"])
def test_every_op_trains_while_first_calls_race(race, backend):
    def work(index):
        with nd.use_backends(*dict.fromkeys([backend, "composed"])):
            for width in (17, 18 + index, 17):  # a signature that all share, and one of its own
                for case in cases(6, width):
                    run_case(case)
        return paddle.is_grad_enabled()

    assert all(race(work))
    stats = nd.stats()
    for op, count in {"rms_norm": 6, "mask_add": 3, "masked_softmax": 3}.items():
        assert stats.calls[op, backend] == stats.backward_calls[op, backend] == count * THREADS
    assert not stats.fallbacks


def test_threads_that_train_and_threads_that_infer_share_a_layer(race):
    layer, x = nd.nn.RMSNorm(16), tensor(normal(5, 16))
    layer(x).backward()
    right, one_gradient = values(layer(x)), values(layer.weight.grad)
    layer.clear_gradients()

    def work(index):
        for _ in range(25):
            with paddle.set_grad_enabled(index % 2 == 0):
                y = layer(x)
                assert y.stop_gradient == bool(index % 2)
            assert (values(y) == right).all()
            if index == 0:  # Paddle does not lock a gradient that it adds to
                y.backward()

    race(work)
    assert_close(layer.weight.grad, 25 * one_gradient)


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_no_thread_gets_the_result_of_a_kernel_that_another_is_still_checking(race, register, phase):
    if phase == "forward":
        register(lambda *arguments: kernels.forward(*arguments) * 2, backward=kernels.backward)
    else:
        register(kernels.forward, backward=lambda *arguments: [it * 2 for it in kernels.backward(*arguments)])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", nd.DispatchWarning)
        race(lambda index: [run_case(cases(6, width)[0]) for width in range(8, 20)])
    assert len([it for it in caught if it.category is nd.DispatchWarning]) == 1
    assert ("rms_norm", "acme") not in (nd.stats().calls if phase == "forward" else nd.stats().backward_calls)
