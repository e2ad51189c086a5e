"""Results are the caller's own: they outlive the pool, and may be changed in place."""

import contextlib
import gc
import sys
import weakref
from pathlib import Path

import numpy as np
import paddle
import pytest

import normdispatch as nd
import normdispatch_cpu
from normdispatch._paddle.tensors import wrap_array
from normdispatch.autograd import attach
from normdispatch.dispatch.op import OPS
from normdispatch.testing.run import CaseRun
from support.processes import run_python
from support.tensors import normal, tensor, values
from support.workload import POOLED, cases, label


@pytest.mark.parametrize("case", cases(*POOLED)[:6], ids=label)
def test_results_and_gradients_outlive_the_pool_and_later_calls(case):
    first, second = CaseRun(case), CaseRun(case, flipped=True)
    first.forward()
    normdispatch_cpu.empty_pool()
    first.backward()
    assert normdispatch_cpu.pool_usage().used_bytes
    for _ in range(2):
        normdispatch_cpu.empty_pool()
        gc.collect(0)
        paddle.autograd.backward(list(second.call()))
    first.check_unchanged()


@pytest.mark.parametrize("backend", ["cpu", "composed", "host"])
@pytest.mark.parametrize("case", cases(4, 9), ids=label)
def test_results_and_gradients_share_memory_with_nothing(backend, case):
    run = CaseRun(case)
    with nd.use_backends(*dict.fromkeys([backend, "composed"])):
        for _ in range(2):  # checked, and then trusted
            results = run.call()
    incoming = [tensor(normal(*result.shape)) for result in results]
    paddle.autograd.backward(list(results), incoming)
    grads = [run.inputs[name].grad for name in case.trainable]
    everything = [*results, *grads, *incoming, *run.inputs.values()]
    expected = [values(it) for it in everything]
    for index, changed in enumerate([*results, *grads]):
        changed.detach().add_(paddle.ones_like(changed))
        expected[index] = values(changed)
        for found, right in zip(everything, expected, strict=True):
            np.testing.assert_array_equal(values(found), right)


@pytest.mark.parametrize("case", cases(*POOLED), ids=label)
def test_a_result_changed_in_place_gives_the_right_gradient_or_an_error(case):
    plain, doubled = CaseRun(case), CaseRun(case)
    (plain.call()[0] * 2).backward()
    y = doubled.call()[0].scale_(2.0)
    if case.op == "masked_softmax":
        with pytest.raises((OSError, RuntimeError), match="y, which backward needs, was changed in place"):
            y.backward()
        return
    y.backward()
    for name in case.trainable:
        np.testing.assert_array_equal(values(doubled.inputs[name].grad), values(plain.inputs[name].grad))


def live_nodes():
    gc.collect()
    return sum(type(it) is attach._Node for it in gc.get_objects())


@pytest.mark.parametrize("penalised", [False, True])
def test_no_second_order_graph_outlives_its_tensors(penalised):
    def step(case, name):
        run = CaseRun(case)
        y = run.call()[0]
        (grad,) = paddle.grad((y * y).sum(), run.inputs[name], create_graph=True)
        if penalised:
            (grad * grad).sum().backward()

    before = live_nodes()
    for case in cases(4, 9):
        for name in case.trainable:
            step(case, name)
    assert live_nodes() == before


@pytest.mark.parametrize("earlier_steps", [0, 2])
def test_a_backward_that_runs_out_of_memory_keeps_nothing(register, earlier_steps):
    memories, errors = [], []

    def forward(scores, mask, scale):
        memory = values(OPS["masked_softmax"].fallbacks.function(scores, mask, scale)).astype(np.float32)
        memories.append(weakref.ref(memory))
        return wrap_array(memory)

    def backward(*arguments):
        if errors:
            raise errors.pop()
        return OPS["masked_softmax"].fallbacks.composed_backward(*arguments)

    register(forward, "masked_softmax", backward=backward, features=["no_mask"])
    scores = tensor(normal(3, 5), trainable=True)
    for _ in range(earlier_steps):
        nd.masked_softmax(scores * 2).backward()
    errors.append(MemoryError)
    gc.disable()
    try:
        with contextlib.suppress(OSError, RuntimeError):
            nd.masked_softmax(scores * 2).backward()
        assert not errors
        assert [memory() for memory in memories] == [None] * len(memories)
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("chain", "length"),
    [
        ("norms", 50_000),
        ("attentions", 8_000),
        *(pytest.param(it, 50_000, marks=pytest.mark.large) for it in ("norms_without_weights", "norms_with_backward")),
    ],
)
def test_freeing_a_long_chain_does_not_overflow_the_stack(chain, length):
    """Paddle's own layer norm and attention survive these lengths."""
    run_python(Path(__file__).with_name("programs") / "long_chain.py", arguments=(chain, length))


def test_releasing_a_graph_runs_no_python_frame_that_could_swallow_a_ctrl_c():
    """An exception in a finaliser, or in a weak reference's callback, is printed and dropped."""
    memory = normal(1, 2)
    x, saved, frames = wrap_array(memory), weakref.ref(memory), []
    x.stop_gradient = False
    graph = [nd.rms_norm(x)]
    del x, memory
    assert saved() is not None
    sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame.f_code.co_name))
    graph.clear()
    sys.setprofile(None)
    assert (saved(), frames) == (None, [])


def test_a_gradient_that_is_passed_straight_on_is_not_accumulated_into(backend):
    scores, mask, grad = tensor(normal(2, 3), trainable=True), tensor(normal(2, 3)), tensor(np.ones((2, 3)))
    for _ in range(3):
        nd.mask_add(scores, mask).backward(grad)
    assert (scores.grad.tolist(), grad.tolist()) == ([[3] * 3] * 2, [[1] * 3] * 2)
