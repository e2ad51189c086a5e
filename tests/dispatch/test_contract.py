import gc
import weakref
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute

import normdispatch as nd
from support import kernels
from support.processes import run_python
from support.rms_norm import DX, X, Y
from support.tensors import assert_close, tensor, values


def test_a_simple_kernel_serves_both_directions(register):
    register(kernels.forward, backward=kernels.backward)
    x, weight = tensor(X, trainable=True), tensor([1, 1], trainable=True)
    y = nd.rms_norm(x, weight)
    y.backward()
    assert_close(y, Y)
    assert_close(x.grad, DX, scale=[1, 1])
    assert nd.stats().calls == nd.stats().backward_calls == {("rms_norm", "acme"): 1}


@pytest.mark.parametrize(
    ("feature", "arguments"),
    [
        ("bias", lambda: {"bias": tensor([0, 0])}),
        ("no_weight", lambda: {"weight": None}),
        ("mixed_dtypes", lambda: {"weight": tensor([1, 1], "float16")}),
        ("weight_offset", lambda: {"weight_offset": 1.0}),
        ("round_to", lambda: {"round_to": paddle.float16}),
        ("out_dtype", lambda: {"out_dtype": "bfloat16"}),
        ("residual", lambda: {"residual": tensor(X)}),
    ],
)
def test_a_kernel_gets_no_call_that_it_did_not_declare(register, feature, arguments):
    register(kernels.forward)
    op = nd.add_rms_norm if feature == "residual" else nd.rms_norm
    explanation = nd.explain(op, tensor(X), **{"weight": tensor([1, 1]), **arguments()})
    assert explanation.backend == "cpu"
    assert dict(explanation.candidates)["acme"] == f"does not declare the feature {feature}"


def test_options_that_change_nothing_keep_a_simple_kernel_in_use(register):
    register(kernels.forward)
    nd.rms_norm(tensor([[X]]), tensor([1, 1]), round_to="float32", out_dtype=paddle.float32, begin_norm_axis=1)
    assert nd.stats().calls == {("rms_norm", "acme"): 1}


def test_a_declared_feature_is_passed_only_when_used(register):
    seen = []

    def forward(x, weight, epsilon, **keywords):
        seen.append(sorted(keywords))
        return kernels.forward(x, weight + keywords.get("weight_offset", 0), epsilon) + keywords.get("bias", 0)

    register(forward, features=["bias", "weight_offset"])
    nd.rms_norm(tensor(X), tensor([1, 2]))
    nd.rms_norm(tensor(X), tensor([1, 2]), bias=tensor([1, 2]), weight_offset=2)
    assert seen == [[], ["bias", "weight_offset"]]


def test_a_kernel_sees_only_contiguous_tensors_with_elements(register):
    seen = []

    def watched(function):
        return lambda *args: seen.extend(t.is_contiguous() and t.size > 0 for t in args[:-1]) or function(*args)

    register(watched(kernels.forward), backward=watched(kernels.backward))
    weight = tensor([1, 9, 2, 9])[::2]
    for _ in range(2):
        nd.rms_norm(tensor([[3, 6], [4, 8]], trainable=True).T, weight).T.backward(tensor([[1, 2], [3, 4]]))
        nd.rms_norm(tensor([[3, 6], [4, 8]]).T, weight)
        nd.rms_norm(paddle.zeros([0, 2]), weight)
    assert seen == [True] * 14


def test_state_goes_from_forward_to_backward_and_is_then_released(register):
    states = []

    def forward(*arguments):
        state = np.arange(3)
        states.append(weakref.ref(state))
        return kernels.forward(*arguments), state

    def backward(*arguments, state):
        assert state is states[0]()
        return kernels.backward(*arguments)

    register(forward, backward=backward, features=["state"])
    y = nd.rms_norm(tensor(X, trainable=True), tensor([1, 2]))
    y.backward(tensor([[1, 2]]))
    gc.collect()
    assert nd.stats().backward_calls == {("rms_norm", "acme"): 1}
    assert states[0]() is None


def test_a_kernel_is_prepared_once_per_signature_and_may_skip_unwanted_gradients(register):
    prepared = []

    def prepare_backward(call):
        prepared.append([name for name, spec in call.inputs.items() if spec.needs_grad])
        return lambda *arguments: (kernels.backward(*arguments)[0], None)

    register(lambda _: prepared.append("forward") or kernels.forward, backward=prepare_backward, features=["prepare"])
    for _ in range(3):
        nd.rms_norm(tensor(X, trainable=True), tensor([1, 1])).backward()
    assert prepared == ["forward", ["x"]]
    assert nd.stats().backward_calls == {("rms_norm", "acme"): 3}


def test_a_backward_that_needs_state_does_not_follow_another_forward(register):
    register(kernels.forward, backend="first", priority=200)
    register(lambda *args: (kernels.forward(*args), None), backward=lambda *args, state: 1 / 0, features=["state"])
    nd.rms_norm(tensor(X, trainable=True), tensor([1, 1])).backward()
    assert nd.stats().backward_calls == {("rms_norm", "cpu"): 1}


def test_supports_is_asked_once_per_signature_and_its_reason_is_kept(register):
    asked = []
    register(kernels.forward, supports=lambda call: asked.append(call) or nd.Refusal("too narrow"))
    for _ in range(3):
        nd.rms_norm(tensor(X), tensor([1, 1]))
    (call,) = asked
    assert (call.device, call.dtype, call.inputs["x"].shape, call.options["epsilon"]) == (
        "cpu",
        "float32",
        (1, 2),
        1e-6,
    )
    assert dict(nd.explain(nd.rms_norm, tensor(X), tensor([1, 1])).candidates)["acme"] == "too narrow"


@pytest.mark.parametrize("supports", [lambda call: 1 / 0, lambda call: True, lambda call: False])
def test_a_broken_supports_passes_the_kernel_over(register, supports):
    register(kernels.forward, supports=supports)
    with pytest.warns(nd.DispatchWarning, match=r"supports\(\) failed"):
        nd.rms_norm(tensor(X), tensor([1, 1]))
    assert nd.stats().calls == {("rms_norm", "cpu"): 1}


def test_explain_gives_every_candidate_a_reason_and_runs_nothing(register):
    register(lambda *arguments: 1 / 0)
    register(kernels.forward, backend="slow", priority=0)
    register(kernels.forward, backend="halves", dtypes=[paddle.float16])
    register(kernels.forward, backend="remote", devices=[" NPU "])
    explanation = nd.explain(nd.rms_norm, tensor(X, trainable=True), tensor([1, 1]))
    assert (explanation.backend, explanation.backward_backend, explanation.device) == ("acme", "cpu", "cpu")
    off = [verdict for verdict in explanation.candidates if str(verdict.reason).startswith("unavailable: ")]
    assert ("vendor", "unavailable: this Paddle has no accelerator") in off
    assert explanation.candidates == (
        *off,
        ("acme", None),
        ("halves", "takes float16, not float32"),
        ("remote", "runs on npu, not on cpu"),
        *((name, "ranks below acme") for name in ("cpu", "slow", "composed", "host")),
    )
    assert dict(explanation.backward_candidates)["acme"] == "has no backward"
    assert not nd.stats().calls


def test_explain_needs_a_function_that_dispatches():
    with pytest.raises(ValueError, match="made no call"):
        nd.explain(paddle.sum, tensor(X))


def test_a_forward_only_scope_is_refused_before_training_starts(register):
    register(kernels.forward)
    with nd.use_backends("acme"), pytest.raises(nd.NoKernelError, match="acme: has no backward"):
        nd.rms_norm(tensor(X, trainable=True), tensor([1, 1]))


@pytest.mark.parametrize(
    ("fields", "error", "words"),
    [
        ({"op": "convolution"}, ValueError, "unknown op 'convolution'.*rms_norm"),
        ({"features": ["biass"]}, ValueError, "unknown feature 'biass'.*bias"),
        ({"dtypes": ["int8"]}, TypeError, "dtypes must be one of"),
        ({"devices": []}, ValueError, "devices must not be empty"),
        ({"backend": "a,b"}, ValueError, "backend must be made of"),
        ({"backend": "composed"}, ValueError, "reserved"),
        ({"devices": ["gpu:0"]}, ValueError, "without an id"),
        ({"backward": 3}, TypeError, "backward must be callable"),
        ({"priority": "high"}, TypeError, "priority"),
        ({"contract": nd.CONTRACT_VERSION + 1}, ValueError, "upgrade normdispatch"),
        ({"differentiable": True, "backward": kernels.backward}, ValueError, "takes no backward"),
    ],
)
def test_a_bad_declaration_is_refused(register, fields, error, words):
    with pytest.raises(error, match=words):
        register(kernels.forward, **fields)


def test_a_backend_may_have_several_kernels_unless_they_are_alike(register):
    register(kernels.forward)
    register(kernels.forward, features=["residual"])
    with pytest.raises(ValueError, match="already has"):
        register(kernels.forward, dtypes=["float32", "float16"])


def test_a_kernel_runs_with_the_grad_mode_off_on_every_call(register):
    modes = []
    register(lambda *arguments: modes.append(paddle.is_grad_enabled()) or kernels.forward(*arguments))
    for _ in range(3):
        nd.rms_norm(tensor(X), tensor([1, 2]))
    assert modes == [False] * 3


class NeedsBothTrainable(paddle.autograd.PyLayer):
    """Like Paddle's fused_rms_norm, its backward raises when an input is frozen."""

    @staticmethod
    def forward(context, x, weight, epsilon):
        context.save_for_backward(x, weight)
        return kernels.forward(x, weight, epsilon)

    @staticmethod
    def backward(context, grad):
        return kernels.backward(grad, *context.saved_tensor(), 1e-6)


def test_a_differentiable_kernel_runs_its_own_backward_only_for_patterns_that_pass(register):
    register(NeedsBothTrainable.apply, differentiable=True)
    x, weight = tensor(X, trainable=True), tensor([1, 1], trainable=True)
    y = nd.rms_norm(x, weight)
    y.backward()
    assert_close(x.grad, DX, scale=[1, 1])

    x, weight = tensor(X, trainable=True), tensor([1, 1])
    with pytest.warns(nd.DispatchWarning, match="acme backward"):
        nd.rms_norm(x, weight).backward()
    assert_close(x.grad, DX, scale=[1, 1])
    assert nd.stats().calls == {("rms_norm", "acme"): 2}
    assert nd.stats().backward_calls == {("rms_norm", "acme"): 1, ("rms_norm", "cpu"): 1}


def test_a_differentiable_kernel_survives_what_its_own_graph_cannot(register):
    """A PyLayer raises on a subset, crashes on a second backward, and has no second order."""
    register(NeedsBothTrainable.apply, differentiable=True)

    def scenario():
        x, weight = tensor(X, trainable=True), tensor([1, 2], trainable=True)
        y = nd.rms_norm(x, weight)
        subsets = [paddle.grad(y, it, retain_graph=True)[0] for it in (weight, x)]
        (first,) = paddle.grad(nd.rms_norm(x, weight), x, create_graph=True)
        return [*subsets, *paddle.grad(first * first, weight)]

    with nd.use_backends("composed"):
        expected = scenario()
    with nd.use_backends("acme"):
        for found, right in zip(scenario(), expected, strict=True):
            assert_close(found, values(right), scale=np.ones(right.shape))
    assert nd.stats().backward_calls["rms_norm", "acme"] >= 1


@pytest.mark.parametrize(
    ("forward", "words"),
    [
        (lambda *args: kernels.forward(*args).detach(), "cut off from the graph"),
        (lambda x, w, eps: kernels.forward(x.detach(), w, eps) + 0 * x, "zeros for the gradient of x"),
    ],
)
def test_a_kernel_that_only_claims_to_be_differentiable_still_trains(register, forward, words):
    register(forward, differentiable=True)
    x = tensor(X, trainable=True)
    with pytest.warns(nd.DispatchWarning, match=words):
        nd.rms_norm(x, tensor([1, 1], trainable=True)).backward()
    assert_close(x.grad, DX, scale=[1, 1])


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_differentiable_kernel_first_met_inside_recompute(register, reentrant):
    register(kernels.forward, differentiable=True)
    x, weight = tensor(X, trainable=True), tensor([1, 1], trainable=True)
    y = recompute(lambda t: nd.rms_norm(t, weight), x, use_reentrant=reentrant, preserve_rng_state=False)
    (y + 0 * nd.rms_norm(x, weight)).backward()
    assert_close(x.grad, DX, scale=[1, 1])
    assert_close(weight.grad, Y[0])
    assert set(nd.stats().calls) == {("rms_norm", "acme")}


def test_a_nested_backward_leaves_the_final_hooks_to_the_users(register, capfd):
    register(kernels.forward, differentiable=True)
    x, seen = tensor(X, trainable=True), []
    paddle.base.core.eager._add_backward_final_hook(lambda: seen.append(x.grad is not None))
    nd.rms_norm(x * 1, tensor([1, 1], trainable=True)).backward()
    assert (seen, capfd.readouterr().err) == ([True], "")
    assert_close(x.grad, DX, scale=np.ones((1, 2)))
    assert nd.stats().calls == nd.stats().backward_calls == {("rms_norm", "acme"): 1}


def test_master_gradients_survive_a_nested_backward_in_the_first_step():
    run_python(Path(__file__).with_name("programs") / "master_gradients.py")
