"""`batch_norm.training`, the optional op that a backend may offer in place of the steps."""

import paddle
import pytest

import normdispatch as nd
from normdispatch.ops.batch_norm import composed
from normdispatch.ops.batch_norm.training import TRAINING
from normdispatch.ops.examination import Examination, examine
from normdispatch.ops.suites import CASES
from support.tensors import assert_close, normal, tensor, values

CASE = CASES["batch_norm/train-float32"]
FORMS = {
    "forward only": {},
    "with a backward": {"backward": TRAINING.composed_backward},
    "own graph": {"differentiable": True},
}


def served():
    return dict(nd.stats().calls.keys())


@pytest.mark.parametrize("form", FORMS)
def test_a_fused_kernel_replaces_the_steps(register, form):
    register(TRAINING.composed_forward, TRAINING.name, **FORMS[form])
    nd.configure(verify="always")
    examine(CASE)
    assert served().keys() == {TRAINING.name, "batch_norm.running"}
    assert served()[TRAINING.name] == "acme"


@pytest.mark.parametrize("spoilt", range(3))
def test_after_a_wrong_result_the_steps_serve_and_the_statistics_are_written_once(register, spoilt):
    def forward(*arguments):
        return [part * 1.01 if i == spoilt else part for i, part in enumerate(TRAINING.composed_forward(*arguments))]

    register(forward, TRAINING.name)
    with nd.use_backends("acme", "composed"), pytest.warns(nd.DispatchWarning, match="wrong values"):
        examine(CASE)
    assert served()["batch_norm.moments"] == "composed"
    assert TRAINING.name not in served()


@pytest.mark.parametrize("spoilt", range(3))
def test_a_wrong_gradient_is_caught(register, spoilt):
    def backward(*arguments):
        return [part * 1.01 if i == spoilt else part for i, part in enumerate(TRAINING.composed_backward(*arguments))]

    register(TRAINING.composed_forward, TRAINING.name, backward=backward)
    with pytest.warns(nd.DispatchWarning, match="backward kernel .* wrong values"):
        examine(CASE)


def test_the_second_order_is_that_of_the_steps(register):
    def second_order():
        examination = Examination(CASE)
        (y,), x = examination.call(), examination.inputs["x"]
        (dx,) = paddle.grad(y, x, tensor(normal(*y.shape)), create_graph=True)
        return paddle.grad((dx * dx).sum(), [x, examination.inputs["weight"]])

    with nd.use_backends("composed"):
        expected = second_order()
    register(TRAINING.composed_forward, TRAINING.name)
    for result, right in zip(second_order(), expected, strict=True):
        assert_close(result, values(right))
    assert served()[TRAINING.name] == "acme"


def test_explain_says_why_a_fused_kernel_was_passed_over(register):
    register(TRAINING.composed_forward, TRAINING.name, supports=lambda call: nd.Refusal("not today"))
    with nd.use_backends("acme", "composed"):
        explanation = nd.explain(Examination(CASE).call)
    assert (explanation.op, explanation.backend) == ("batch_norm.moments", "composed")
    assert dict(explanation.later_steps[-1].candidates)["acme"] == "not today"


def test_a_fusion_hides_no_step_that_ranks_higher_and_runs_none_that_is_off(register):
    def first_op():
        explanation = nd.explain(Examination(CASE).call)
        return explanation.op, explanation.backend

    assert first_op() == (TRAINING.name, "cpu")
    with nd.use_backends("composed", "cpu"):
        assert first_op() == ("batch_norm.moments", "composed")
    nd.configure(disable="cpu:batch_norm.sums")
    assert first_op() == ("batch_norm.moments", "cpu")
    nd.configure(disable=None)
    register(composed.moments, "batch_norm.moments", backend="slow", priority=0)
    assert first_op() == (TRAINING.name, "cpu")
    register(composed.moments, "batch_norm.moments")
    assert first_op() == ("batch_norm.moments", "acme")


def test_the_bias_may_change_before_backward_as_with_the_steps():
    examination = Examination(CASE)
    (y,), bias = examination.call(), examination.inputs["bias"]
    with paddle.no_grad():
        bias.add_(paddle.ones_like(bias))
    y.sum().backward()
    assert_close(bias.grad, [60.0] * 19)
    assert nd.stats().backward_calls == {(TRAINING.name, "cpu"): 1}
