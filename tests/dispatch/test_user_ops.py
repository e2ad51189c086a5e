"""`nd.op`: a user's function gets all that a built-in op has."""

import inspect
import json
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute

import normdispatch as nd
from normdispatch.testing import case_names, check_backend, check_case
from support import user_ops
from support.kernels import FAULTS
from support.processes import python_command, run_python
from support.tensors import assert_close, normal, tensor, values
from support.user_ops import check_soft_sign, define_soft_sign

NAME = "acme.soft_sign"
PROGRAMS = Path(__file__).with_name("programs")


@pytest.fixture(params=[(), ("x",)], ids=["whole", "rows"])
def soft_sign(request):
    return define_soft_sign(independent_rows=request.param)


def served():
    return nd.stats().calls, nd.stats().backward_calls


def operands(dtype="float32", trainable=True):
    return tensor(normal(4, 64), dtype, trainable), tensor(normal(64, seed=1), dtype, trainable)


@pytest.mark.parametrize("frozen", [None, "x", "gain"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_function_serves_as_composed(soft_sign, dtype, frozen):
    check_soft_sign(soft_sign, dtype, frozen, rows=40, shift=0.5)
    assert served() == ({(NAME, "composed"): 2},) * 2


@pytest.mark.parametrize("frozen", [None, "x", "gain"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_types_that_the_cpu_has_no_kernels_for_go_to_the_host(soft_sign, dtype, frozen):
    with pytest.warns(nd.DispatchWarning, match="composed"):
        check_soft_sign(soft_sign, dtype, frozen)
    assert served() == ({(NAME, "host"): 2},) * 2


def test_one_result_may_be_computed_from_another():
    @nd.op("acme.powers")
    def powers(x):
        square = x * x
        return square * x, square

    x = tensor([1, 2, 3], trainable=True)
    sum(powers(x)).sum().backward()
    assert (x.grad.tolist(), nd.stats().backward_calls.keys()) == ([5, 16, 33], {("acme.powers", "composed")})


def test_a_kernel_serves_both_directions_or_borrows_the_functions_backward(soft_sign, register):
    register(user_ops.forward, NAME, backward=user_ops.backward)
    register(user_ops.forward, NAME, backend="shifted", features=["shift"], priority=0)
    check_soft_sign(soft_sign, shift=1)
    assert served() == ({(NAME, "acme"): 2},) * 2
    nd.reset_stats()
    check_soft_sign(soft_sign, shift=2.0)
    assert served() == ({(NAME, "shifted"): 2}, {(NAME, "composed"): 2})
    assert "the feature shift" in dict(nd.explain(soft_sign, *operands(), shift=2.0).candidates)["acme"]


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("slot", ["y", "dx", "dgain"])
def test_the_guard_catches_a_fault_in_either_direction(soft_sign, register, slot, fault):
    spoil, words = FAULTS[fault]

    def backward(*arguments):
        found = zip(("dx", "dgain"), user_ops.backward(*arguments), strict=True)
        return [spoil(it) if name == slot else it for name, it in found]

    forward = (lambda *arguments: spoil(user_ops.forward(*arguments))) if slot == "y" else user_ops.forward
    register(forward, NAME, backward=backward)
    with pytest.warns(nd.DispatchWarning, match=words):
        check_soft_sign(soft_sign, rows=40)
    assert [(it.backend, it.phase) for it in nd.stats().fallbacks] == [
        ("acme", "forward" if slot == "y" else "backward")
    ]


def test_the_settings_apply(soft_sign, register):
    register(lambda x, gain: 1 / 0, NAME)
    for entry in ("acme:acme", "acme:ACME.soft_sign"):
        nd.configure(disable=entry)
        assert nd.explain(soft_sign, *operands()).backend == "composed"
    nd.configure(disable=None, strict=True)
    with pytest.raises(nd.KernelError, match="ZeroDivisionError"):
        soft_sign(*operands())
    with nd.use_backends("host"):
        check_soft_sign(soft_sign)


@pytest.mark.parametrize("backend", ["acme", "composed", "host"])
def test_gradients_of_any_order_and_under_recompute(register, backend):
    def scenario(function):
        x, gain = operands("float64")
        found = [function(x * 1, gain)]
        for target in (x, x, gain):
            found += paddle.grad((found[-1] * found[-1]).sum(), target, create_graph=True)
        for reentrant in (True, False):
            recompute(function, x, gain, use_reentrant=reentrant, preserve_rng_state=False).backward()
        return [*found, x.grad, gain.grad]

    def polynomial(x, gain):  # Paddle has the third order of few ops.
        return x * x * x * gain * gain

    op = nd.op("acme.cubic")(polynomial)
    register(polynomial, "acme.cubic", dtypes=["float64"])
    with nd.use_backends(*dict.fromkeys([backend, "host"])):
        for found, right in zip(scenario(op), scenario(polynomial), strict=True):
            assert_close(found, values(right))
    assert set(nd.stats().calls) == {("acme.cubic", backend)}


def test_optional_tensors_tuples_and_integers(register):
    @nd.op("acme.lookup", examples=lambda: {"index": np.array([2, 0, 2]), "table": [3, 5], "bias": [5]})
    def lookup(index, table, bias=None, *, axes=(0,)):
        rows = paddle.gather(table, index) if bias is None else paddle.gather(table, index) + bias
        return rows, rows.argmax(-1), rows.sum(axes)

    def forward(index, table, **keywords):
        seen.append(sorted(keywords))
        return inspect.unwrap(lookup)(index, table, **keywords)

    seen = []
    register(forward, "acme.lookup", features=["bias", "axes"])
    index, table = paddle.to_tensor([0, 0, 0]), tensor(normal(1, 5), trainable=True)
    bias = tensor(normal(5, seed=1), trainable=True)
    rows, best, total = lookup(index, table, axes=[0])
    assert (best.tolist(), best.stop_gradient, seen) == ([normal(1, 5).argmax()] * 3, True, [[]])
    total.backward()
    assert (table.grad.tolist(), rows.stop_gradient) == ([[3] * 5], False)
    lookup(bias=bias, table=table, index=index, axes=[0, 1])[2].backward()
    assert (bias.grad.tolist(), seen[-1]) == ([3] * 5, ["axes", "bias"])
    assert check_backend("acme") == 4


@pytest.mark.parametrize("backend", ["composed", "host"])
def test_a_function_may_return_views_and_ignore_inputs(backend):
    @nd.op("acme.views")
    def views(x, y, unused):
        return x, x.T, x + y

    x, y, unused = (tensor(normal(2, 3, seed=seed), trainable=True) for seed in range(3))
    with nd.use_backends(backend):
        for _ in range(2):
            results = views(x, y, unused)
            sum(it.sum() for it in results).backward()
    assert len({it.data_ptr() for it in (x, *results)}) == 4
    assert [values(it.grad).mean() for it in (x, y, unused)] == [6, 2, 0]


def test_a_function_that_reads_values_and_cannot_run_in_float64():
    matrix = tensor(normal(64, 3))

    @nd.op("acme.project")
    def project(x):
        return (matrix.T @ x.T).T if x.sum() > 0 else -x @ matrix

    assert_close(project(tensor(np.ones((2, 64)))), np.ones((2, 64)) @ values(matrix))
    assert set(nd.stats().calls) == {("acme.project", "composed")}


@pytest.mark.parametrize(
    ("function", "dtypes"),
    [
        (lambda x, y: (x + x, y + y, x + y), ["bfloat16", "float32", "float32"]),
        (lambda x, y: ((x + x).astype("float32"), (x.astype("float32") + y).astype(x.dtype)), ["float32", "bfloat16"]),
    ],
)
def test_the_host_gives_the_dtypes_that_a_device_with_half_kernels_would(function, dtypes):
    with nd.use_backends("host"):
        results = nd.op("acme.mixed")(function)(tensor([1, 2], "bfloat16"), tensor([3, 5]))
    assert [it.dtype for it in results] == [getattr(paddle, name) for name in dtypes]


def test_threads_may_bring_new_shapes_at_once(soft_sign):
    def run(first):
        for rows in range(first, 40, 4):
            check_soft_sign(soft_sign, rows=rows)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, range(1, 5)))
    assert served() == ({(NAME, "composed"): 78},) * 2


@pytest.mark.parametrize(("first", "later"), [([1, 1], [1, 1]), ([0], [7]), ([1], [7])])
def test_a_kernel_that_ignores_integers_earns_no_trust(register, first, later):
    op = nd.op("acme.shift")(lambda x, steps: x + steps.astype(x.dtype))
    register(lambda x, steps: x + float(first[0]), "acme.shift")
    with pytest.warns(nd.DispatchWarning, match="wrong values"):
        results = [op(tensor([1, 2]), paddle.to_tensor(steps)) for steps in (first, later)]
    assert results[1].tolist() == [1 + later[0], 2 + later[0]]


def test_a_probe_that_the_function_refuses_blames_no_kernel():
    @nd.op("acme.positive")
    def positive(x, flags):
        if not flags.all():
            raise ValueError("a flag is off")
        return x * x

    nd.configure(strict=True)
    positive(tensor([[1, 2]], trainable=True), paddle.ones([5], "bool")).backward()
    assert served() == ({("acme.positive", "composed"): 1},) * 2


@pytest.mark.parametrize("factor", [0, 1, 2])
def test_a_kink_does_not_blind_the_guard_in_half_precision(register, factor):
    def forward(x, bias):
        return (x.astype("float32") + bias.astype("float32")).clip(0).astype(x.dtype)

    def backward(grad, x, bias):
        dx = grad.astype("float32") * (forward(x, bias).astype("float32") > 0).astype("float32")
        return dx.astype(x.dtype), (factor * dx.sum(0)).astype(x.dtype)

    op = nd.op("acme.relu")(lambda x, bias: paddle.nn.functional.relu(x + bias))
    register(forward, "acme.relu", backward=backward, dtypes=["bfloat16"])
    x, bias, grad = (
        tensor(normal(*it, seed=seed), "bfloat16", True) for seed, it in enumerate([(256, 512), (512,), (256, 512)])
    )
    with nd.use_backends("acme", "host"), warnings.catch_warnings():
        warnings.simplefilter("ignore", nd.DispatchWarning)
        op(x, bias).backward(grad.detach())
    assert served()[1] == {("acme.relu", "acme" if factor == 1 else "host"): 1}


def test_an_example_outside_the_functions_domain_is_blamed():
    nd.op("acme.log", examples={"x": [4, 8]})(lambda x: paddle.log(x))
    with pytest.raises(AssertionError, match="the function itself gives NaN for example1"):
        check_backend("host", op="acme.log")


def test_a_function_that_cancels_raises_no_false_alarm():
    op = nd.op("acme.cancels")(lambda x: paddle.cos(x) - 1)
    op(tensor(1e-3 * normal(50, 50), trainable=True)).backward()
    assert served() == ({("acme.cancels", "composed"): 1},) * 2


def test_independent_rows_are_sampled_and_may_broadcast(register):
    sizes = []

    @nd.op("acme.scale", independent_rows=["x", "factor"])
    def scale(x, factor):
        sizes.append(x.size)
        return x * factor

    register(lambda x, factor: x * factor, "acme.scale", backward=lambda g, x, f: (g * f, (g * x).sum(0)))
    x, factor = tensor(normal(50, 300, 32), trainable=True), tensor(normal(300, 32))
    scale(x, factor).backward()
    assert max(sizes) == 6 * 32
    factor.stop_gradient = False
    scale(x, factor).backward()
    assert max(sizes) < x.size
    assert served() == ({("acme.scale", "acme"): 2},) * 2


def test_empty_and_strided_tensors(soft_sign):
    x, gain = operands()
    assert_close(soft_sign(x.T.clone().T, gain), values(soft_sign(x, gain)))
    soft_sign(tensor(np.zeros((0, 64)), trainable=True), gain).sum().backward()
    assert not values(gain.grad).any()
    assert nd.op("acme.count")(lambda x: x.sum() + 1)(paddle.zeros([0, 3])).item() == 1


@pytest.mark.parametrize("full_graph", [True, False], ids=["ast", "sot"])
@pytest.mark.filterwarnings("ignore:.*:UserWarning")
def test_tracing(soft_sign, register, full_graph):
    def block(x, gain, shift=1.0):
        return soft_sign(x * 1, gain, shift=shift) * 1

    register(user_ops.forward, NAME)
    check_soft_sign(paddle.jit.to_static(block, full_graph=full_graph))
    assert set(nd.stats().calls) == {(NAME, "composed" if full_graph else "acme")}


def test_the_examples_check_a_backend(soft_sign, register):
    register(user_ops.forward, NAME, backward=user_ops.backward)
    names = case_names(op="acme", dtype="float32")
    assert check_backend("acme") == len(names) == 4
    assert check_backend("host", op=NAME) == 16
    register(user_ops.forward, NAME, backend="lazy", backward=lambda g, x, gain: user_ops.backward(g, x, gain * 0 + 1))
    with pytest.raises(AssertionError, match=r"(?s)WRONG.*backward.*acme.soft_sign\(x: float32 \[4, 64\]"):
        check_case("lazy", names[0])


def test_the_command_line_knows_an_imported_op():
    def run(*words):
        command = python_command("", path=[PROGRAMS])
        command["args"] = [sys.executable, "-m", "normdispatch", *words, "--import", "op_plugin", "--json"]
        return json.loads(subprocess.run(**command, capture_output=True, check=True).stdout)

    assert run("check", "acme")["cases_run"] == 4
    (device,) = run("report", "--op", NAME, "--dtype", "float32", "--bench")["devices"]
    assert [(it["op"], it["status"], it["backend"]) for it in device["cells"]] == [(NAME, "ok", "acme")] * 2
    assert [it["op"] for it in device["timings"]] == [NAME] * 2


def test_a_plugins_kernel_waits_for_its_op():
    run_python(PROGRAMS / "late_op.py", NORMDISPATCH_DISABLE="host:acme.soft_sign")


def test_the_same_definition_replaces_itself_and_its_kernels_are_checked_anew():
    def run_cell(power):
        @nd.op("acme.power")
        def raised(x):
            return x**power

        return raised, nd.Kernel("acme.power", backend="acme", devices="cpu", dtypes="float32", forward=lambda x: x * x)

    x = tensor([[2, 3]])
    raised, kernel = run_cell(2)
    nd.register(kernel)
    try:
        assert raised(x).tolist() == [[4, 9]]
        raised, again = run_cell(3)
        with pytest.warns(nd.DispatchWarning, match="wrong values"):
            assert raised(x).tolist() == [[8, 27]]
        kernel = nd.register(again)
    finally:
        nd.unregister(kernel)


@pytest.mark.parametrize(
    ("name", "fields", "function", "error", "words"),
    [
        ("rms_norm", {}, lambda x: x, ValueError, "'rms_norm' is taken by normdispatch"),
        (NAME, {}, lambda x: x, ValueError, "is taken by support.user_ops"),
        ("a,b", {}, lambda x: x, ValueError, "name must be made of"),
        (print, {}, None, TypeError, "name must be text"),
        ("a.b", {}, lambda *x: x, TypeError, r"cannot take \*x"),
        ("a.b", {}, lambda x, axis=1: x, TypeError, "axis is positional"),
        ("a.b", {}, lambda *, x: x, TypeError, "first parameter"),
        ("a.b", {}, lambda x, *, state=0: x, ValueError, "state is a feature"),
        ("a.b", {"independent_rows": "y"}, lambda x: x, ValueError, "independent_rows: 'y'"),
        ("a.b", {"examples": [{"y": [1]}]}, lambda x: x, TypeError, "examples: .* 'x'"),
        ("a.b", {"examples": [{"x": 3}]}, lambda x: x, TypeError, "examples: x must be a shape"),
    ],
)
def test_a_bad_definition_is_refused(name, fields, function, error, words):
    define_soft_sign()
    with pytest.raises(error, match=words):
        nd.op(name, **fields)(function)


def test_a_bad_call_names_its_cause_and_blames_no_kernel(soft_sign):
    x, gain = operands()
    for call, error, words in [
        (lambda: soft_sign(x, None), TypeError, "gain must be a paddle.Tensor"),
        (lambda: soft_sign(x), TypeError, "gain"),
        (lambda: soft_sign(x, gain, shfit=1), TypeError, "shfit"),
        (lambda: soft_sign(x, gain, shift=gain), TypeError, "shift is keyword-only"),
        (lambda: soft_sign(x, gain, shift={}), TypeError, "shift must be hashable"),
        (lambda: soft_sign(x, gain[:5]), ValueError, "(?i)broadcast"),
        (lambda: nd.op("a.none")(lambda x: None)(x), TypeError, "a.none must return a tensor"),
        (lambda: nd.op("a.fft")(lambda x: paddle.fft.rfft(x))(x), TypeError, "the result is complex64"),
        (lambda: nd.op("a.closure")(lambda x: x * gain)(x), TypeError, "trainable tensor that is not an argument"),
        (lambda: nd.op("a.sum", independent_rows="x")(lambda x: x.sum(0))(x), ValueError, "independent_rows"),
    ]:
        with pytest.raises(error, match=words):
            call()
    assert not nd.stats().fallbacks
