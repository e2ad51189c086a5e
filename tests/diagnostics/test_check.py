"""`check` as a plugin's author meets it: it must fail each broken kernel, say why, and pass each sound one."""

import json
import re
import signal
import subprocess
import sys
import textwrap

import paddle
import pytest

import normdispatch as nd
from diagnostics.broken_kernels import (
    IGNORED_FEATURES,
    IGNORED_IN_BACKWARD,
    faulty,
    one_nan,
    only_when,
    overwrites,
    sound,
    spoils,
)
from normdispatch.dispatch.contract import family
from normdispatch.testing import case_names, check_backend, check_case
from normdispatch.testing.run import CaseRun
from normdispatch.testing.suites import SUITES, case_name
from support import kernels
from support.attention import OPS_FOR_PLUGINS
from support.processes import python_command, run_python

BROKEN = {
    "nan": (faulty("rms_norm", lambda right, *args: one_nan(right(*args))), "y.*nan"),
    "nan in dx": (faulty("rms_norm", spoils(0, one_nan), "backward"), "gradient of x.*nan"),
    "changes the start of x": (faulty("rms_norm", overwrites(0, 0)), "changed x"),
    "changes the weight": (faulty("rms_norm", overwrites(1, 0.43)), "changed weight"),
    "changes the mask": (faulty("mask_add", overwrites(1, 0.43)), "changed mask"),
    "changes x in backward": (faulty("rms_norm", overwrites(1, 0.43), "backward"), "changed x"),
    "changes the gradient": (faulty("rms_norm", overwrites(0, 0.43), "backward"), "changed the gradient of y"),
    "wrong dx": (faulty("rms_norm", spoils(0, lambda dx: dx * 1.0001), "backward"), "gradient of x is wrong"),
    "wrong dweight": (faulty("rms_norm", spoils(1, lambda dw: dw * 1.0001), "backward"), "gradient of weight is wrong"),
    "wrong db": (faulty("attention.matmul", spoils(1, lambda db: db * 1.01), "backward"), "gradient of b"),
    "ignores weight": (
        faulty("rms_norm", lambda right, x, weight, epsilon: right(x, None, epsilon)),
        "wrong values for y",
    ),
    "ignores epsilon": (faulty("rms_norm", lambda right, x, weight, _: right(x, weight, 1e-6)), "large_epsilon"),
    "ignores scale": (faulty("masked_softmax", lambda right, scores, mask, _: right(scores, mask, 1.0)), "scale_alone"),
    "ignores momentum": (faulty("batch_norm.running", lambda right, *args: right(*args[:4], 0.9)), "new_mean"),
    "raises": (faulty("rms_norm", lambda right, *args: 1 / 0), "ZeroDivisionError"),
    "raises in backward": (faulty("rms_norm", lambda right, *args: 1 / 0, "backward"), "ZeroDivisionError"),
    "cut from the graph": (
        faulty("rms_norm", lambda right, *args: right(*args).detach(), backward=None, differentiable=True),
        "cut off from the graph",
    ),
    "wrong graph": (
        faulty(
            "rms_norm",
            lambda right, x, weight, epsilon: right(x, weight, epsilon) + (x - x.detach()) * 1e-4,
            backward=None,
            differentiable=True,
        ),
        "gradient of x is wrong",
    ),
}

# The calls in which a kernel is slightly wrong, and a case that must show it.
SOMETIMES_WRONG = {
    "odd widths": (lambda x, weight: x.shape[-1] > 8 and x.shape[-1] % 2, "2x2x3x129"),
    "large sizes": (lambda x, weight: x.size > 2**18, "70x4096"),
    "frozen x": (lambda x, weight: weight.needs_grad and not x.needs_grad, "frozen_x"),
    "frozen weight": (lambda x, weight: x.needs_grad and not weight.needs_grad, "frozen_weight"),
}

# What shows which feature was ignored, where the failing case is not named after it.
SIGNS = {
    "mixed_dtypes": "other_dtype|_parameters|_running_var",
    "select_mask": "bool_mask",
    "activation": "/silu",
    "mask_grad": "gradient of mask",
    "broadcast_mask": "/broadcast",
    "channels_last": "_last",
    "global_stats": "/eval",
    "padding_mask": "padding",
    "startend_row_indices": "ranges",
    "seed": "/dropout",
    "strided": "/filled",
}
COMES_WITH = {
    ("attention", "select_mask"): ["mask"],
    ("attention", "mask_grad"): ["mask"],
    ("attention", "dropout"): ["seed"],
    ("attention", "seed"): ["dropout"],
}


def small_calls(call):
    """Keeps these tests cheap."""
    return nd.Refusal("too large") if any(spec.size > 10_000 for spec in call.inputs.values()) else None


def small_calls_with(feature):
    def supports(call):
        is_used = call.strided if feature == "strided" else feature in call.features
        return small_calls(call) if is_used else nd.Refusal("too plain")

    return supports


def failures_of_acme():
    """The part of the message that lists the failed cases. Acme's kernels declare one op, and only float32."""
    with pytest.raises(AssertionError, match=r"acme failed \d+ of") as caught:
        check_backend("acme", device="cpu")
    return re.search(r"(?ms)^(WRONG|RAISES):.*", str(caught.value))[0]


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_kernel_fails_with_its_cause(register, name):
    fields, cause = BROKEN[name]
    register(**fields, supports=small_calls)
    assert re.search(cause, failures_of_acme(), re.IGNORECASE)


@pytest.mark.parametrize(
    ("case", "phase", "index", "name"),
    [
        ("rms_norm/1031x128", "forward", 0, "x"),
        ("rms_norm/1031x128", "backward", 1, "x"),
        ("masked_softmax/1x4x300x300", "backward", 1, "y"),
        ("masked_softmax/1x4x300x300", "backward", 0, "the gradient of y"),
    ],
)
def test_one_changed_value_in_the_middle_of_a_large_input_fails(register, case, phase, index, name):
    register(**faulty(case.partition("/")[0], overwrites(index, 0.43), phase))
    with pytest.raises(AssertionError, match=f"changed {name}"):
        check_case("acme", f"{case}-float32")


@pytest.mark.parametrize("name", SOMETIMES_WRONG)
def test_a_kernel_that_is_wrong_in_few_calls_fails_in_those(register, name):
    condition, case = SOMETIMES_WRONG[name]
    register(**only_when(lambda call: condition(**call.inputs)))
    message = failures_of_acme()
    assert f"rms_norm/{case}-float32" in message
    assert "rms_norm/2x3x64-float32" not in message
    with pytest.raises(AssertionError, match="y is wrong"):
        check_case("acme", f"rms_norm/{case}-float32")
    check_case("acme", "rms_norm/2x3x64-float32")


def test_there_is_a_broken_kernel_for_every_feature():
    features = {name: op.signature.features for name, op in OPS_FOR_PLUGINS.items()}
    assert {op: set(faults) for op, faults in IGNORED_FEATURES.items()} == features


@pytest.mark.parametrize(
    ("op", "feature", "fault", "phase"),
    [
        *((op, feature, *fault) for op, faults in IGNORED_FEATURES.items() for feature, fault in faults.items()),
        *((*row, "backward") for row in IGNORED_IN_BACKWARD),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_feature_passes_when_honoured_and_fails_when_ignored(register, monkeypatch, op, feature, fault, phase):
    fields = {"features": [feature, *COMES_WITH.get((op, feature), ())], "supports": small_calls_with(feature)}
    register(**faulty(op, fault, phase, **fields))
    # The check would run the refused cases on `host`, which takes most of the time.
    for name, suite in [it for it in SUITES.items() if it[1].kernel_op == op]:
        taken = [it for it in suite.cases if it.dtype == "float32" and nd.explain(CaseRun(it).call).backend == "acme"]
        monkeypatch.setitem(SUITES, name, suite._replace(cases=taken or suite.cases[:1]))
    message = failures_of_acme()
    assert re.search(SIGNS.get(feature, feature), message)
    register(**sound(op, backend="honest", **fields))
    check_case("honest", re.search(r"\S+/\S+-float\d+", message)[0])


@pytest.mark.parametrize(("feature", "cause"), [("prepare", "RAISES"), ("state", "declares state|returned 1 values")])
@pytest.mark.parametrize("op", OPS_FOR_PLUGINS)
def test_ignoring_a_feature_that_every_op_has_fails(register, op, feature, cause):
    register(**sound(op, features=[feature]))
    with pytest.raises(AssertionError, match=cause):
        check_case("acme", case_name(SUITES[op if op in SUITES else family(op)].cases[1]))


def test_a_failure_in_batch_norm_names_the_step(register):
    register(**sound("batch_norm.input_gradient"))
    register(**faulty("batch_norm.sums", lambda right, *args: 1 / 0))
    with pytest.raises(AssertionError, match=r"batch_norm\.sums"):
        check_case("acme", "batch_norm/37x5-float32")


def test_a_sound_kernel_does_not_hide_a_broken_one_of_its_backend(register):
    register(**sound("rms_norm", priority=200, supports=small_calls))
    fields, cause = BROKEN["wrong dweight"]
    register(**fields, supports=small_calls)
    assert cause in failures_of_acme()


@pytest.mark.parametrize(
    ("fields", "reason"),
    [({"supports": lambda call: nd.Refusal("no licence")}, "no licence"), ({"devices": ["elsewhere"]}, "on elsewhere")],
    ids=["refuses everything", "absent device"],
)
def test_a_backend_that_runs_no_case_fails_with_the_reason(register, fields, reason):
    register(**sound("masked_mean", **fields))
    with pytest.raises(AssertionError, match="no case ran") as caught:
        check_backend("acme")
    assert reason in str(caught.value)


@pytest.mark.parametrize("op", OPS_FOR_PLUGINS)
def test_a_sound_forward_alone_passes(register, op):
    calls = []

    def counts(right, *arguments):
        calls.append(op)
        return right(*arguments)

    register(**faulty(op, counts, backward=None, supports=small_calls))
    assert 0 < check_backend("acme") <= len(calls)


@pytest.mark.parametrize("fields", [{"backward": kernels.backward}, {"differentiable": True}], ids=["plain", "graph"])
def test_a_sound_kernel_passes_and_the_process_is_as_before(register, fields):
    register(kernels.forward, supports=small_calls, **fields)
    settings = nd.settings()
    assert 0 < check_backend("acme") < len(case_names(op="rms_norm", dtype="float32"))
    assert nd.settings() == settings
    nd.reset_stats()
    nd.rms_norm(paddle.ones([2, 3]), paddle.ones([3]))
    assert nd.stats().calls == {("rms_norm", "acme"): 1}


def run_check(*arguments):
    command = {**python_command(""), "args": [sys.executable, "-m", "normdispatch", "check", *arguments]}
    return subprocess.run(**command, capture_output=True, text=True, timeout=600)


@pytest.fixture(scope="module")
def fatal():
    return run_check("fatal", "--import", "diagnostics.broken_kernels", "--time-limit", "4")


def printed_reproduction(output, status):
    return textwrap.dedent(re.search(rf"(?ms)^{status}:.*?^( *#.*?check_case\(.*?)$", output)[1])


def test_a_crash_and_a_hang_fail_and_the_rest_still_runs(fatal):
    assert fatal.returncode == 1
    assert re.findall(r"(?m)^(CRASH|HANG|WRONG|RAISES): (\S+),", fatal.stdout) == [
        ("CRASH", "rms_norm/5x7-float32"),
        ("WRONG", "mask_add/mask_and_causal-float32"),
        ("HANG", "masked_mean/losses-float32"),
    ]
    assert "SIGSEGV" in fatal.stdout
    assert re.search(r"masked_softmax float32 +[1-9]\d* +0 ", fatal.stdout)


def test_the_printed_lines_reproduce_a_wrong_result(fatal):
    result = run_python(printed_reproduction(fatal.stdout, "WRONG"), check=False)
    assert "AssertionError" in result.stderr
    assert "WRONG: mask_add/mask_and_causal-float32" in result.stderr


def test_the_printed_lines_reproduce_a_crash(fatal):
    no_core_dump = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
    result = run_python(no_core_dump + printed_reproduction(fatal.stdout, "CRASH"), check=False)
    assert result.returncode == -signal.SIGSEGV


def test_the_cpu_backend_passes():
    ops = ["add_rms_norm", "add_layer_norm", "instance_norm", "mask_add", "batch_norm"]
    result = run_check("cpu", "--op", ",".join(ops), "--dtype", "float32", "--json")
    assert result.returncode == 0, result.stdout + result.stderr
    assert json.loads(result.stdout)["cases_run"] == len(case_names(ops, "float32"))


def test_an_unknown_backend_is_a_usage_error():
    result = run_check("cpus")
    assert result.returncode == 2
    assert "'cpus' is not one of cpu" in result.stderr


def test_each_kernel_gets_a_verdict_even_behind_one_that_raises(register):
    def forward(x, weight, epsilon):
        return (x.astype("float64") * paddle.rsqrt(x.astype("float64").square().mean(-1, True) + epsilon)).astype(
            x.dtype
        ) * weight

    register(lambda *arguments: 1 / 0, name="first", priority=103)
    register(forward, name="second", priority=102)
    register(forward, name="third", priority=101, supports=lambda call: nd.Refusal("it needs a new driver"))
    register(forward, "layer_norm", name="other op")
    with pytest.raises(AssertionError) as caught:
        check_case("acme", "rms_norm/frozen_x-float32")
    assert re.findall(r"^ *(passed|failed|not run) +(\w+ \(.*)", str(caught.value), re.MULTILINE) == [
        ("failed", "rms_norm (first): 1 of 1 case in float32"),
        ("passed", "rms_norm (second): 1 case in float32"),
        ("not run", "rms_norm (third): it needs a new driver"),
    ]
