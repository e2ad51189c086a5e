"""`batch_norm.training`, the optional op that a backend may offer in place of the steps."""

import paddle
import pytest

import normdispatch as nd
from normdispatch.ops.batch_norm import steps
from normdispatch.ops.batch_norm.training import TRAINING
from normdispatch.testing.run import CaseRun, run_case
from normdispatch.testing.suites import CASES
from support.tensors import assert_close, normal, tensor, values

CASE = CASES["batch_norm/train-float32"]


def fused_forward(x, weight, bias, epsilon):
    statistics = steps.moments(x)
    return steps.normalise(x, *statistics, weight, bias, epsilon), *statistics


FORMS = {
    "forward only": {},
    "with a backward": {"backward": TRAINING.fallbacks.composed_backward},
    "own graph": {"differentiable": True},
}


def served():
    return dict(nd.stats().calls.keys())


@pytest.mark.parametrize("form", FORMS)
def test_a_fused_kernel_replaces_the_steps(register, form):
    register(fused_forward, TRAINING.name, **FORMS[form])
    nd.configure(verify="always")
    run_case(CASE)
    assert served().keys() == {TRAINING.name, "batch_norm.running"}
    assert served()[TRAINING.name] == "acme"


@pytest.mark.parametrize("spoilt", range(3))
def test_after_a_wrong_result_the_steps_serve_and_the_statistics_are_written_once(register, spoilt):
    def forward(*arguments):
        return [part * 1.01 if i == spoilt else part for i, part in enumerate(fused_forward(*arguments))]

    register(forward, TRAINING.name)
    with nd.use_backends("acme", "composed"), pytest.warns(nd.DispatchWarning, match="wrong values"):
        run_case(CASE)
    assert served()["batch_norm.moments"] == "composed"
    assert TRAINING.name not in served()


@pytest.mark.parametrize("spoilt", range(3))
def test_a_wrong_gradient_is_caught(register, spoilt):
    def backward(*arguments):
        return [
            part * 1.01 if i == spoilt else part
            for i, part in enumerate(TRAINING.fallbacks.composed_backward(*arguments))
        ]

    register(fused_forward, TRAINING.name, backward=backward)
    with pytest.warns(nd.DispatchWarning, match="backward kernel .* wrong values"):
        run_case(CASE)


def test_the_second_order_is_that_of_the_steps(register):
    def second_order():
        run = CaseRun(CASE)
        (y,), x = run.call(), run.inputs["x"]
        (dx,) = paddle.grad(y, x, tensor(normal(*y.shape)), create_graph=True)
        return paddle.grad((dx * dx).sum(), [x, run.inputs["weight"]])

    with nd.use_backends("composed"):
        expected = second_order()
    register(fused_forward, TRAINING.name)
    for result, right in zip(second_order(), expected, strict=True):
        assert_close(result, values(right))
    assert served()[TRAINING.name] == "acme"


def test_explain_says_why_a_fused_kernel_was_passed_over(register):
    register(fused_forward, TRAINING.name, supports=lambda call: nd.Refusal("not today"))
    with nd.use_backends("acme", "composed"):
        explanation = nd.explain(CaseRun(CASE).call)
    assert (explanation.op, explanation.backend) == ("batch_norm.moments", "composed")
    assert dict(explanation.later_steps[-1].candidates)["acme"] == "not today"


def test_a_fusion_hides_no_step_that_ranks_higher_and_runs_none_that_is_off(register):
    def first_op():
        explanation = nd.explain(CaseRun(CASE).call)
        return explanation.op, explanation.backend

    assert first_op() == (TRAINING.name, "cpu")
    with nd.use_backends("composed", "cpu"):
        assert first_op() == ("batch_norm.moments", "composed")
    nd.configure(disable="cpu:batch_norm.sums")
    assert first_op() == ("batch_norm.moments", "cpu")
    nd.configure(disable=None)
    register(steps.moments, "batch_norm.moments", backend="slow", priority=0)
    assert first_op() == (TRAINING.name, "cpu")
    register(steps.moments, "batch_norm.moments")
    assert first_op() == ("batch_norm.moments", "acme")


def test_the_bias_may_change_before_backward_as_with_the_steps():
    run = CaseRun(CASE)
    (y,), bias = run.call(), run.inputs["bias"]
    with paddle.no_grad():
        bias.add_(paddle.ones_like(bias))
    y.sum().backward()
    assert_close(bias.grad, [60.0] * 19)
    assert nd.stats().backward_calls == {(TRAINING.name, "cpu"): 1}
