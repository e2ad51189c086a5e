"""What earns a kernel trust, and what a check may cost."""

import logging
import tracemalloc

import numpy as np
import paddle
import pytest

import normdispatch as nd
from normdispatch.dispatch.op import OPS
from normdispatch.ops.batch_norm import cases as batch_norm
from normdispatch.ops.group_norm import cases as group_norm
from normdispatch.ops.layer_norm import cases as layer_norm
from normdispatch.ops.masked_mean import cases as masked_mean
from normdispatch.ops.masks import cases as masks
from normdispatch.ops.matmul import cases as matmul
from normdispatch.ops.rms_norm import cases as rms_norm
from normdispatch.testing.run import CaseRun, run_case
from normdispatch.verify import sampling
from support import kernels
from support.tensors import normal, tensor


def data(*shape, dtype="float32"):
    return tensor(normal(*shape), dtype, trainable=True)


def ones(*shape):
    return paddle.ones(shape)


def without(op, index=None, keyword=None, neutral=paddle.ones_like, phase="forward"):
    """The op's own functions, of which one gets a neutral value in place of one argument."""
    functions = {"forward": OPS[op].fallbacks.function, "backward": OPS[op].fallbacks.composed_backward}
    sound = functions[phase]

    def ignoring(*arguments, **keywords):
        arguments = [neutral(it) if position == index else it for position, it in enumerate(arguments)]
        return sound(*arguments, **{name: neutral(it) if name == keyword else it for name, it in keywords.items()})

    return {
        "op": op,
        "features": OPS[op].signature.features,
        "dtypes": ["float32", "bfloat16"],
        **functions,
        phase: ignoring,
    }


def padding():
    """Only a row that the guard does not sample is padded."""
    mask = np.ones((64, 9))
    mask[3, -2:] = 0
    return tensor(mask, "int64")


def eval_batch_norm():
    return nd.batch_norm(data(6, 3, 4), 0 * ones(3), ones(3), ones(3), 0 * ones(3))


def scores():
    return data(64, 5, 9)


ZERO = {"neutral": paddle.zeros_like}
IGNORING = {
    "a weight of ones": (without("rms_norm", 1), lambda: nd.rms_norm(data(4, 8), ones(8))),
    "a weight near ones": (
        without("rms_norm", 1),
        lambda: nd.rms_norm(data(4, 8, dtype="bfloat16"), tensor(1 + 0.005 * normal(8), "bfloat16")),
    ),
    "a weight in backward": (without("rms_norm", 2, phase="backward"), lambda: nd.rms_norm(data(4, 8), ones(8))),
    "a zero bias": (without("rms_norm", keyword="bias", **ZERO), lambda: nd.rms_norm(data(4, 8), bias=0 * ones(8))),
    "a layer norm's zero bias": (
        without("layer_norm", 2, **ZERO),
        lambda: nd.layer_norm(data(4, 8), None, 0 * ones(8)),
    ),
    "a group norm's weight": (without("group_norm", 1), lambda: nd.group_norm(data(4, 8, 3), 2, ones(8))),
    "a zero input": (without("rms_norm", 0, **ZERO), lambda: nd.rms_norm(0 * data(4, 8))),
    "a gradient of ones": (without("rms_norm", 0, phase="backward"), lambda: nd.rms_norm(data(4, 8))),
    "a zero mask": (without("masked_softmax", 1, **ZERO), lambda: nd.masked_softmax(scores(), 0 * ones(1, 5, 9))),
    "a true mask": (without("mask_add", 1), lambda: nd.mask_add(scores(), ones(1, 5, 9).astype("bool"))),
    "rare padding": (
        without("masked_softmax", keyword="padding_mask"),
        lambda: nd.masked_softmax(scores(), padding_mask=padding()),
    ),
    "a loss's mask": (without("masked_mean", 1), lambda: nd.masked_mean(data(4, 8), ones(4, 8))),
    "a fresh running mean": (without("batch_norm.normalise", 1, **ZERO), eval_batch_norm),
    "a fresh running variance": (without("batch_norm.normalise", 2), eval_batch_norm),
}


@pytest.mark.parametrize("what", IGNORING)
def test_a_kernel_that_ignores_a_neutral_value_is_caught_on_its_first_call(register, what):
    fields, call = IGNORING[what]
    register(**fields)
    with pytest.warns(nd.DispatchWarning, match="acme .* returned (wrong values|zeros)"):
        call().backward()


@pytest.fixture
def checks(caplog):
    """A function that gives the number of value checks since it was last called."""

    def count():
        found = caplog.text.count("conclusive:")
        caplog.clear()
        return found

    with caplog.at_level(logging.DEBUG, "normdispatch"):
        yield count


def train_batch_norm():
    weight, bias = tensor(np.ones(3), trainable=True), tensor(np.zeros(3), trainable=True)
    return nd.batch_norm(data(8, 3, 20, 20), 0 * ones(3), ones(3), weight, bias, training=True)


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("call", [train_batch_norm, *(IGNORING[it][1] for it in IGNORING if "loss" not in it)])
def test_a_sound_kernel_passes_on_its_first_call_under_a_sum_loss(checks, call):
    nd.configure(verify="first")
    call().backward()
    assert checks()
    for _ in range(3):
        call().backward()
    assert not checks()


def test_values_that_give_no_verdict_are_followed_by_a_probe(checks):
    nd.configure(verify="first")
    for _ in range(5):
        nd.rms_norm(1e20 * data(4, 8))
    assert checks() == 2


def test_a_call_that_no_values_can_decide_is_checked_ever_more_rarely(checks):
    one_key = data(4, 1)
    nd.masked_softmax(one_key).backward()
    for _ in range(1000):
        nd.masked_softmax(one_key).backward()
    assert 10 < checks() <= 60


@pytest.mark.parametrize("shape", [(9, 100), (1, 64), (4096, 16), (64, 4096)])
@pytest.mark.parametrize("slot", [0, 1], ids=["dx", "dweight"])
@pytest.mark.parametrize("factor", [1.0, 1.05, 0.96])
def test_a_systematic_error_is_caught_below_the_tolerance_for_single_values(register, shape, slot, factor):
    def backward(*arguments):
        found = kernels.backward(*(it.astype("float32") for it in arguments[:-1]), arguments[-1])
        return [(it * factor if index == slot else it).astype("bfloat16") for index, it in enumerate(found)]

    register(OPS["rms_norm"].fallbacks.function, backward=backward, dtypes=["bfloat16"])
    case = rms_norm.Case("any", shape, dict.fromkeys(("x", "weight"), "bfloat16"))
    if factor == 1:
        run_case(case)
        assert nd.stats().backward_calls == {("rms_norm", "acme"): 1}
    else:
        with pytest.warns(nd.DispatchWarning, match="wrong values for the gradient"):
            run_case(case)


MANY = 48 * sampling.BLOCK_VALUES
FULL_NORM = dict.fromkeys(("x", "weight", "bias", "residual"), "float32")
LARGE = [
    rms_norm.Case("wide", (2, MANY // 2), FULL_NORM),
    *(
        masks.Case(op, "wide", (1, 2, MANY // 2), "float32", masks.Mask(mask, "float32"), trainable=("scores", "mask"))
        for op, mask in (("mask_add", (1, 2, 1)), ("masked_softmax", (1, 1, MANY // 2)))
    ),
    layer_norm.Case("wide", (2, MANY // 2), FULL_NORM),
    *(group_norm.Case("one image", (1, 2, MANY // 2), 1, "float32", last, "silu") for last in (False, True)),
    batch_norm.Case("one image", (1, 2, MANY // 2), "float32"),
    masked_mean.Case("repeated mask", (2, MANY // 2 + 1), "float32", mask_shape=(1, MANY // 2 + 1)),
    matmul.Case("long cache", (1, 1, 2, 4, MANY // 4), "float32", True),
    matmul.Case("long sum", (1, 1, 2, MANY // 4, 4), "float32"),
]


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, marks=[pytest.mark.large] * (case is not LARGE[0])) for case in LARGE],
    ids=lambda case: f"{case.op} {case.name}",
)
def test_a_check_is_bounded_by_values_and_not_by_rows(checks, case):
    """NumPy reports its arrays to tracemalloc, and neither Paddle nor the CPU backend does."""
    run = CaseRun(case)
    nd.configure(verify="off")
    grads = [tensor(normal(*it.shape)) for it in run.call()]
    checks()
    nd.configure(verify="always")
    tracemalloc.start()
    try:
        paddle.autograd.backward(list(run.call()), grads)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert checks() >= 2
    assert peak < 8 * MANY  # That is the size of one float64 copy.


@pytest.mark.parametrize("position", [0, -1], ids=["first", "last"])
@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("case", LARGE[:3], ids=lambda case: case.op)
def test_a_fault_at_either_end_of_a_wide_row_is_caught(register, case, phase, position):
    op = OPS[case.op.removeprefix("add_")]
    functions = {"forward": op.fallbacks.function, "backward": op.fallbacks.composed_backward}
    sound = functions[phase]

    def spoilt(*arguments, **keywords):
        result = sound(*arguments, **keywords)
        first, *rest = result if isinstance(result, tuple) else [result]
        first = first.clone()
        first[..., position] += 1
        return (first, *rest) if rest else first

    register(op=op.name, features=op.signature.features, **functions | {phase: spoilt})
    with pytest.warns(nd.DispatchWarning, match=f"acme {phase} .* wrong values"):
        paddle.autograd.backward(list(CaseRun(case).call()))
