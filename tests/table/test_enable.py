"""Turning it on and off, and what happens where it cannot work."""

import importlib
import threading

import numpy as np
import paddle
import pytest

import normdispatch as nd
from normdispatch.table import policy
from normdispatch.verify.health import Record
from support.processes import run_python
from support.tensors import tensor, values


def has_half_products():
    try:
        return bool(tensor([[2]], "float16") @ tensor([[3]], "float16") == 6)
    except RuntimeError:
        return False


def test_undo_gives_stock_paddle_back_and_a_second_call_changes_nothing():
    stock = paddle.base.core._get_all_register_op_kernels()
    assert not has_half_products()
    with nd.enable() as first:
        nd.enable().undo()
        assert has_half_products()
    assert not has_half_products()
    assert {name: sorted(it) for name, it in paddle.base.core._get_all_register_op_kernels().items()} == {
        name: sorted(it) for name, it in stock.items()
    }
    with nd.enable():
        first.undo()
        assert has_half_products()


def test_a_static_program_outlives_undo():
    def function(x):
        return paddle.cumsum(x @ x, 0)

    traced, x = paddle.jit.to_static(function, full_graph=True), tensor([[1, 2], [0, 1]], "float16")
    with nd.enable():
        before = values(traced(x)).tolist()
    assert values(traced(x)).tolist() == before == [[1, 4], [1, 5]]


def test_it_may_be_turned_on_and_off_while_other_threads_compute():
    stop, results = threading.Event(), []

    def work():
        while not stop.is_set():
            results.append(float((tensor([1, 2]) * 2).sum()))

    (thread := threading.Thread(target=work)).start()
    for _ in range(10):
        nd.enable().undo()
    stop.set()
    thread.join()
    assert set(results) == {6}


def test_the_process_may_end_while_a_thread_computes():
    run_python(
        """
        import threading, time, paddle, normdispatch as nd
        nd.enable()
        x = paddle.ones([64, 64], "bfloat16")
        kept = paddle.jit.to_static(paddle.nn.Softmax(), full_graph=True)
        kept(x)
        worker = threading.Thread(target=lambda: [x @ x for _ in range(2000)])
        worker.start()
        """
    )


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("paddle.__version__ = '3.4.0'", "has changed nothing, because it knows Paddle 3.0 to 3.3, and this is 3.4.0"),
        ("sys.modules['normdispatch.table._table'] = None", "guards only predictors, because this install lacks"),
    ],
)
def test_where_it_cannot_work_it_changes_no_kernel_and_says_so(change, reason):
    result = run_python(
        f"""
        import sys, paddle, pytest
        {change}
        import normdispatch as nd
        with nd.enable() as done, pytest.raises(RuntimeError, match="not registered"):
            paddle.ones([2, 2], "float16").matmul(paddle.ones([2, 2], "float16"))
        print(done.reason, nd.rms_norm(paddle.ones([4]), epsilon=0.0).tolist())
        nd.configure(strict=True)
        with pytest.raises(nd.KernelError, match={reason!r}):
            nd.enable()
        """
    )
    assert reason.partition("because ")[2] in result.stdout
    assert "[1.0, 1.0, 1.0, 1.0]" in result.stdout
    assert result.stderr.count(f"nd.enable {reason}") == 1


@pytest.mark.usefixtures("enabled")
def test_checks_fall_on_the_same_calls_as_those_of_our_own_ops():
    random = np.random.default_rng(0)
    calls = [(1000 + index // 5, bool(index > 40 and random.random() < 0.7)) for index in range(5000)]
    record, expected = Record(), []
    for index, (size, is_conclusive) in enumerate(calls):
        if record.is_check_due(size):
            record.add_check(size, is_conclusive)
            expected.append(index)
    assert importlib.import_module("normdispatch.table._table").checked_calls(calls) == expected


@pytest.mark.skipif(not paddle.__version__.startswith("3.3."), reason="the policy also has the names of later releases")
def test_the_policy_names_no_kernel_that_paddle_lacks():
    known = {it[0] for it in importlib.import_module("normdispatch.table._table").kernels()}
    only_on_devices = {"fused_dropout_add", "top_p_sampling"}
    lists = policy.RANDOM, policy.MANY_ANSWERS, policy.TIES, policy.OPTIMIZERS, policy.EXACT_FOR_INTEGERS, policy.SAVED
    names = {name.removesuffix("_grad") for it in (*lists, policy.PRODUCTS, *policy.CUTS.values()) for name in it}
    assert {it for it in names - only_on_devices if not {it, f"{it}_grad"} & known} == set()
