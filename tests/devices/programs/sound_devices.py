"""Checks on a device with no kernels of its own. The first argument names the function to run."""

import contextlib
import functools
import resource
import sys
import threading

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute

import normdispatch as nd
from normdispatch.testing.run import run_case
from normdispatch.testing.suites import CASES
from support.attention import EXTRA_STEPS, check_dropout_is_replayed, small_blocks
from support.on_device import backends, card, check_every_op
from support.rms_norm import DX, X, Y
from support.tensors import assert_close, normal, tensor, values


def second_device(extent, *dtypes):
    check_every_op(card(1), dtypes, every_case=extent == "every case")
    assert {backend for _, backend in nd.stats().calls} == {"composed"}
    assert not nd.stats().fallbacks
    assert paddle.get_device() == "sycl:0"
    assert str((tensor(X) * 2).place) == "Place(sycl:0)"
    explanation = nd.explain(nd.rms_norm, tensor(X, place=card(1)))
    assert explanation.device == "sycl:1"
    assert "NORMDISPATCH_CPU_DEVICES" in dict(explanation.candidates)["cpu"]


def host_backend():
    with nd.use_backends("host"), pytest.warns(nd.DispatchWarning, match="copied back, which is slow") as caught:
        check_every_op(card(1))
    backends_by_op = [key for key in nd.stats().calls if key[0] not in EXTRA_STEPS]
    assert len([w for w in caught if w.category is nd.DispatchWarning]) == len(backends_by_op) == 12


def host_memory(index, dtype):
    check_every_op(card(int(index)), [dtype])
    for op in ("rms_norm", "layer_norm", "group_norm", "mask_add", "masked_softmax", "masked_mean", "attention"):
        assert backends(op) == {"cpu"}
    assert not nd.stats().fallbacks


def cpu_tensors():
    for backend in ("cpu", "composed"):
        with nd.use_backends(backend, "composed"):
            check_every_op(paddle.CPUPlace())
    assert not nd.stats().fallbacks
    with pytest.raises(ValueError, match="weight is on sycl:1, but x is on sycl:0"):
        nd.rms_norm(tensor(X), tensor([1, 1], place=card(1)))
    with pytest.raises(ValueError, match="padding_mask is on cpu, but query is on sycl:0"):
        nd.attention(*[paddle.ones([1, 1, 1, 1])] * 3, padding_mask=tensor([[1]], place=paddle.CPUPlace()))


def unusual_calls():
    # Strided, where the device cannot make a tensor contiguous.
    x = tensor([[3, 6], [4, 8]]).T
    assert_close(nd.rms_norm(x), Y.repeat(2, 0))
    assert not x.is_contiguous()

    # Zero-size.
    x, weight = tensor(np.zeros((0, 2)), trainable=True, place=card(1)), tensor([1, 1], trainable=True, place=card(1))
    y = nd.rms_norm(nd.rms_norm(x, weight), weight)
    y.sum().backward()
    assert str(y.place) == str(weight.grad.place) == "Place(sycl:1)"
    assert weight.grad.tolist() == [0, 0]

    # AMP, under which stock ops would be cast to a dtype that the device lacks.
    for level in ("O1", "O2"):
        for _ in range(3):
            x = tensor(X, trainable=True)
            with paddle.amp.auto_cast(level=level, use_promote=False):
                y, frozen = nd.rms_norm(x, tensor([1, 1])), nd.rms_norm(x.detach())
                output = nd.attention(*[x.detach()[None, None]] * 3) if level == "O1" else frozen
                y.backward()
            assert y.dtype == frozen.dtype == output.dtype == paddle.float32
            assert_close(frozen, Y)
            assert_close(x.grad, DX, scale=[1, 1])

    # The second order, with a frozen operand.
    def second_order(place):
        x = tensor(normal(3, 4), trainable=True, place=place)
        y = nd.masked_softmax(nd.rms_norm(x, tensor(normal(4), place=place)), causal=True)
        (first,) = paddle.grad(y, x, tensor(normal(3, 4, seed=1), place=place), create_graph=True)
        return paddle.grad(first, x, tensor(normal(3, 4, seed=2), place=place))[0]

    assert_close(second_order(card(0)), values(second_order(paddle.CPUPlace())))
    assert not nd.stats().fallbacks


def dropout_under_recompute():
    for reentrant in (True, False):
        check_dropout_is_replayed(functools.partial(recompute, use_reentrant=reentrant), card(0))
    assert backends("attention.dropout") == {"composed"}


def attention_in_blocks():
    nd.configure(strict=True)
    with small_blocks(8):
        for name in ("plain", "causal_more_queries", "trained_bias_per_key", "everything"):
            run_case(CASES[f"attention/{name}-float32"], card(1))
    assert nd.stats().calls["masked_softmax", "composed"] > 16


def default_device_of_other_threads():
    seen, both_inside = [], threading.Barrier(2)

    def look():
        seen.append((paddle.get_device(), str(paddle.ones([1]).place)))

    @nd.op("acme.watched")
    def watched(x):
        if x.place.is_cpu_place():
            (other := threading.Thread(target=look)).start()
            other.join()
            with contextlib.suppress(threading.BrokenBarrierError):
                both_inside.wait(1)
        return x * paddle.arange(4, dtype=x.dtype)

    threads = [threading.Thread(target=watched, args=[tensor(normal(rows, 4), place=card(0))]) for rows in (2, 20)]
    for step in threading.Thread.start, threading.Thread.join:
        list(map(step, threads))
    look()
    assert len(seen) > 4
    assert set(seen) == {("sycl:0", "Place(sycl:0)")}


def long_attention(causal):
    def train(tokens):
        inputs = [tensor(normal(1, tokens, 8, 32, seed=seed), trainable=True) for seed in range(3)]
        nd.attention(*inputs, causal=causal == "causal").sum().backward()
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    before = train(64)
    print(added := train(4096) - before)
    assert added < 500


def empty_gradients():
    for dtype in ("float32", "bfloat16"):
        x, weight = tensor(np.zeros((0, 4)), dtype, True, card(1)), tensor(np.ones(4), dtype, True, card(1))
        y = nd.rms_norm(x, weight)
        y.backward()
        assert (list(x.grad.shape), values(weight.grad).tolist()) == ([0, 4], [0] * 4)
        assert {str(it.place) for it in (y, x.grad, weight.grad)} == {str(x.place)}


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
