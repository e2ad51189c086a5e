"""Every op, in both directions, with every kind of kernel failure in each of its results."""

import paddle
import pytest

import normdispatch as nd
from normdispatch.dispatch.op import OPS
from normdispatch.dispatch.plan import Plan
from normdispatch.dispatch.settings import scoped
from normdispatch.testing.run import CaseRun, run_case
from normdispatch.testing.suites import SUITES
from support.attention import OPS_FOR_PLUGINS
from support.kernels import FAULTS


def calls_of(case):
    plans = []
    with scoped(backends=("composed",), make_plan=lambda *arguments: plans.append(Plan(*arguments)) or plans[-1]):
        run_case(case)
    return [(plan.op, plan.call) for plan in plans]


# For each op, a call that reaches it, and how many tensors its forward and its backward return.
MATRIX = {
    op.name: (suite.full, len(call.outputs), len(op.backward.returns(call)) if op.backward else 0)
    for suite in SUITES.values()
    for op, call in calls_of(suite.full)
    if op.name == suite.kernel_op or op.name not in SUITES
}
SLOTS = [
    (op, phase, slot)
    for op, (_, *counts) in MATRIX.items()
    for phase, count in zip(("forward", "backward"), counts, strict=True)
    for slot in range(count)
]
DIRECTIONS = [(op, phase) for op, phase, slot in SLOTS if slot == 0]
DIFFERENTIABLE = [op for op, phase in DIRECTIONS if phase == "backward"]


@pytest.fixture
def spoil(register):
    """Registers the composed op as a plugin's kernel, whose results in one phase pass through `change`."""

    def register_spoilt(name, phase, change, **fields):
        op = OPS[name]
        functions = {"forward": op.fallbacks.function, "backward": None if fields else op.fallbacks.composed_backward}
        sound = functions[phase]

        def spoilt(*arguments, **keywords):
            with nd.use_backends("composed"):  # A fused op's function calls its steps.
                result = sound(*arguments, **keywords)
            # Copies, so that a fault in one result touches nothing else.
            results = change([it.clone() for it in (result if isinstance(result, tuple) else [result])], arguments)
            return results[0] if len(results) == 1 else tuple(results)

        register(op=name, features=op.signature.features, **functions | {phase: spoilt}, **fields)
        nd.configure(backends="acme,composed")

    return register_spoilt


def in_slot(slot, fault):
    return lambda results, arguments: [fault(it) if index == slot else it for index, it in enumerate(results)]


def served(op, phase):
    return (nd.stats().calls if phase == "forward" else nd.stats().backward_calls).get((op, "acme"), 0)


def assert_caught(op, phase):
    """`run_case` compares every result and gradient, and fails on running statistics that moved twice or never."""
    with pytest.warns(nd.DispatchWarning):
        run_case(MATRIX[op][0])
    run_case(MATRIX[op][0])
    (fallback,) = nd.stats().fallbacks
    assert (fallback.op, fallback.backend, fallback.phase, fallback.count) == (op, "acme", phase, 1)
    assert not served(op, phase)
    return fallback.reason


def test_the_matrix_has_every_op_and_direction():
    assert set(MATRIX) == set(OPS_FOR_PLUGINS)
    assert set(DIFFERENTIABLE) == {name for name, op in OPS_FOR_PLUGINS.items() if op.fallbacks.composed_backward}


@pytest.mark.parametrize(("op", "phase"), DIRECTIONS)
def test_without_a_fault_the_kernel_serves(spoil, op, phase):
    counts = set()
    spoil(op, phase, lambda results, arguments: counts.add(len(results)) or results)
    run_case(MATRIX[op][0])
    assert (served(op, phase), counts) == (1, {MATRIX[op][1 if phase == "forward" else 2]})


# A scalar has no rows and no sparse form.
IMPOSSIBLE = {("masked_mean", "forward", "last_row"), ("masked_mean", "forward", "sparse")}


@pytest.mark.parametrize(
    ("op", "phase", "slot", "fault"),
    [(*slot, fault) for slot in SLOTS for fault in FAULTS if (*slot[:2], fault) not in IMPOSSIBLE],
)
def test_a_faulty_result(spoil, op, phase, slot, fault):
    change, words = FAULTS[fault]
    spoil(op, phase, in_slot(slot, change))
    reason = assert_caught(op, phase)
    assert words in reason or (fault == "last_row" and "zeros" in reason)  # The guard may sample only that row.


@pytest.mark.parametrize(("op", "phase"), DIRECTIONS)
@pytest.mark.parametrize("change", [lambda results: results[1:], lambda results: results * 2], ids=["fewer", "more"])
def test_a_wrong_number_of_results(spoil, op, phase, change):
    spoil(op, phase, lambda results, arguments: change(results))
    assert "values, not" in assert_caught(op, phase)


# The gradient of an addition is rightly the incoming one.
@pytest.mark.parametrize(("op", "phase"), [it for it in DIRECTIONS if it != ("mask_add", "backward")])
def test_an_input_in_place_of_a_result(spoil, op, phase):
    spoil(op, phase, lambda results, arguments: [arguments[0], *results[1:]])
    assert_caught(op, phase)


@pytest.mark.parametrize("op", ["mask_add", "masked_softmax"])
def test_one_tensor_as_two_gradients_whose_values_are_right(spoil, op):
    """Paddle accumulates in place, so the next step's gradients would both be wrong."""
    spoil(op, "backward", lambda results, arguments: [results[0]] * 2)
    assert "the memory of the gradient of scores" in assert_caught(op, "backward")


@pytest.mark.parametrize(("op", "phase"), DIRECTIONS)
@pytest.mark.parametrize("position", [0, -1], ids=["first", "last"])
def test_a_changed_input_is_an_error(spoil, op, phase, position):
    def overwrite(results, arguments):
        victim = [it for it in arguments if isinstance(it, paddle.Tensor)][position]
        victim.detach().copy_(paddle.zeros_like(victim), True)
        return results

    spoil(op, phase, overwrite)
    with pytest.raises((nd.KernelError, OSError, RuntimeError), match=r"acme .* changed .*, which is an input"):
        run_case(MATRIX[op][0])
    run_case(MATRIX[op][0])
    assert not served(op, phase)


def _with_gradient(change):
    def fault(result):
        if not result.stop_gradient:
            result.register_hook(change)
        return result

    return fault


GRAPH_FAULTS = {
    "cut_off": lambda result: result.detach(),
    **{name: _with_gradient(FAULTS[name][0]) for name in ("raises", "zeros", "nan")},
    "doubled": _with_gradient(lambda grad: grad * 2),
}


@pytest.mark.parametrize("op", DIFFERENTIABLE)
@pytest.mark.parametrize("fault", GRAPH_FAULTS)
def test_a_differentiable_kernel_with_a_faulty_graph(spoil, op, fault):
    spoil(op, "forward", in_slot(0, GRAPH_FAULTS[fault]), differentiable=True)
    assert_caught(op, "backward")
    assert served(op, "forward") == 2


@pytest.mark.parametrize("op", DIFFERENTIABLE)
@pytest.mark.parametrize("fault", ["raises", "unallocated", "shape", "zeros", "nan"])
def test_a_differentiable_kernel_with_a_faulty_result(spoil, op, fault):
    spoil(op, "forward", in_slot(0, FAULTS[fault][0]), differentiable=True)
    assert FAULTS[fault][1] in assert_caught(op, "forward")


@pytest.mark.parametrize(("op", "phase"), DIRECTIONS)
@pytest.mark.parametrize("kind", [MemoryError, KeyboardInterrupt])
def test_a_failed_allocation_or_an_interrupt_reaches_the_caller_and_costs_nothing(spoil, op, phase, kind):
    errors = [kind()]

    def fail_once(results, arguments):
        if errors:
            raise errors.pop()
        return results

    spoil(op, phase, fail_once)
    run = CaseRun(MATRIX[op][0])
    if phase == "backward" or op in ("batch_norm.sums", "batch_norm.input_gradient"):
        run.forward()
        with pytest.raises((OSError, RuntimeError), match=kind.__name__):  # as Paddle wraps it
            run.backward()
    else:
        with pytest.raises(kind):
            run.forward()
    assert paddle.is_grad_enabled()
    run.check_unchanged()  # the running statistics too
    run_case(MATRIX[op][0])
    assert served(op, phase) == 1
    assert not nd.stats().fallbacks
