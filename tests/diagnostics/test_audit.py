import re
from pathlib import Path

import numpy as np
import pytest
from paddle.base import core

from normdispatch._paddle.kernels import kernels_by_device
from normdispatch.diagnostics.audit import audit_primitives, untried_kernels
from normdispatch.diagnostics.child import primitives as probe
from normdispatch.diagnostics.cure import DeviceKernel, Kernels, black_list_variable
from normdispatch.diagnostics.findings import CPU_FALLBACK, MISSING, NATIVE, UNALLOCATED, Primitive
from normdispatch.diagnostics.primitive_table import ROWS
from normdispatch.diagnostics.workers import Workers
from normdispatch.testing.findings import CRASH, HANG, RAISES, RUNNING, WRONG
from support.devices import BROKEN_MATMUL, device_environment
from support.processes import run_python

PROGRAMS = Path(__file__).with_name("programs")

FAULTS = (
    f"{BROKEN_MATMUL},bmm:always=zeros,add:large=wrong,multiply:large=crashes,divide:always=raises,"
    "subtract:never=none,softmax:always=hangs,rsqrt_grad:always=wrong,sgd:always=off,"
    "gelu:never=none,relu:never=none,tanh:never=none,tanh_grad:never=none,sigmoid:never=none"
)
TRAINED = [row for row in ROWS.values() if row.gradients]
EXPECTED = {
    "matmul rank 3": (WRONG, "is off by"),
    "matmul rank 4": (UNALLOCATED, "returns a tensor without memory"),
    "bmm": (WRONG, "returns zeros"),
    "add": (WRONG, "on large tensors is off by"),
    "multiply": (CRASH, "on large tensors was killed by SIGSEGV"),
    "divide": (RAISES, "raises .*the divide kernel failed to launch"),
    "rsqrt backward": (WRONG, "is off by"),
    "softmax": (HANG, "did not finish in 3 s"),
    "sgd": (WRONG, "is off by"),
    "contiguous": (MISSING, "needs a kernel"),
    "slice backward": (MISSING, "needs a kernel"),
}


def audit_of(faults, skipped_ops=(), **variables):
    with Workers(device_environment("npu", faults, opaque=True) | variables, time_limit=3) as workers:
        return {primitive.name: primitive for primitive in audit_primitives(workers, "npu:1", skipped_ops)}


@pytest.fixture(scope="module")
def faulty():
    return audit_of(FAULTS)


def test_each_planted_fault_is_named_and_nothing_else_is_blamed(faulty):
    statuses = {name: primitive.status for name, primitive in faulty.items() if primitive.is_faulty}
    assert statuses == {name: status for name, (status, _) in EXPECTED.items()}
    for name, (_, detail) in EXPECTED.items():
        assert re.match(detail, faulty[name].detail), faulty[name]


def test_hidden_fallbacks_are_told_from_the_devices_own_kernels(faulty):
    assert {faulty[name].status for name in ("matmul rank 2", "matmul rank 3 by 2", "subtract")} == {NATIVE}
    assert {faulty[name].status for name in ("gelu", "gelu by tanh", "relu", "tanh backward", "sigmoid")} == {NATIVE}
    assert {faulty[name].status for name in ("rsqrt", "sum", "where", "subtract backward")} == {CPU_FALLBACK}


def test_the_backward_of_a_faulty_forward_is_not_judged(faulty):
    assert "matmul rank 4 backward" not in faulty
    assert "matmul rank 2 backward" in faulty


def test_an_ops_other_forms_are_tried_after_a_crash_but_not_after_a_hang():
    faults = FAULTS.replace(BROKEN_MATMUL, "matmul:rank2=crashes,matmul:rank4=hangs")
    others = {row.op for row in ROWS.values()} - {"matmul_v2", "softmax"}
    found = audit_of(faults, others, CUSTOM_DEVICE_BLACK_LIST="softmax")
    assert {name: it.status for name, it in found.items() if re.fullmatch("matmul.*(?<!backward)", name)} == {
        "matmul rank 2": CRASH,
        "matmul rank 3": NATIVE,
        "matmul rank 4": HANG,
    }
    assert found["matmul rank 4"].detail.endswith("its other forms were not tried")
    assert (found["softmax"].status, found["softmax"].detail) == (CPU_FALLBACK, "on the black list")


def test_each_row_runs_only_the_kernel_that_its_black_list_name_stands_for():
    """On a device without kernels, Paddle logs each one that it runs."""
    # Not kernel_factory in full: at exit Paddle frees a GLOG_vmodule of over 15 characters twice, and may hang.
    variables = {"GLOG_vmodule": "kernel_fact*=3", "FLAGS_use_stride_kernel": "0"}
    kernels = {}
    log = run_python(PROGRAMS / "audit_with_markers.py", **device_environment("npu"), **variables).stderr
    for part in log.split("trying: ")[1:]:
        kernels.setdefault(part.partition("\n")[0], set()).update(re.findall(r"missing \S+ kernel: (\w+)", part))
    strays = {}
    for row in ROWS.values():
        own = {name for op in row.op.split(",") for name in (op, core._get_phi_kernel_name(op))}
        if len(kernels[row.name]) != 1 or not kernels[row.name] <= own:
            strays[row.name] = kernels[row.name]
        backward = kernels.get(row.backward_name, set()) - kernels[row.name]
        if row.gradients and backward != {core._get_phi_kernel_name(row.backward_op)}:
            strays[row.backward_name] = backward
    on_every_device = "reshape", "reshape backward", "flatten", "flatten backward"
    assert strays == {name: set() for name in on_every_device}


def test_each_name_is_spelt_as_a_black_list_takes_it():
    """The test above would also accept a kernel's own name, which a black list ignores."""
    known = kernels_by_device()["cpu"]
    ops = [op for row in ROWS.values() for op in (row.op, row.backward_op)[: 2 if row.gradients else 1]]
    assert [op for op in ops if known.isdisjoint(op.split(","))] == []
    assert "fill_any" in ops


def test_a_kernel_is_tried_only_if_it_ran_on_the_device():
    found = [Primitive("gelu", WRONG), Primitive("tanh", CPU_FALLBACK), Primitive("tanh backward", NATIVE)]
    names = ["conv3d", "gelu", "gelu_grad", "tanh", "tanh_grad"]
    kernels = Kernels("npu", [DeviceKernel(name, name, True) for name in names])
    assert untried_kernels(kernels, found) == ("conv3d", "gelu_grad", "tanh")


@pytest.fixture
def audit_here(monkeypatch):
    def audit(*rows):
        notes = []
        monkeypatch.setattr(probe.worker, "note", notes.append)
        for row in rows:
            monkeypatch.setitem(ROWS, row.name, row)
        probe.audit("cpu", [row.name for row in rows], [])
        return [note for note in notes if note.status != RUNNING]

    return audit


def test_everything_is_native_on_the_cpu(audit_here):
    found = audit_here(*ROWS.values())
    assert [primitive for primitive in found if primitive.status != NATIVE] == []
    assert len(found) == sum(2 if row.gradients else 1 for row in ROWS.values())


def test_every_row_notices_a_last_result_or_gradient_that_is_one_percent_off(audit_here):
    def spoilt(function):
        def call(*arguments):
            *sound, last = probe._several(function(*arguments))
            return *sound, last * 1.01 if last.dtype == np.float64 else np.roll(last, 1)

        return call

    forwards = audit_here(*[row._replace(expect=spoilt(row.expect), gradients=None) for row in ROWS.values()])
    assert [it.name for it in forwards if it.status != WRONG] == []
    backwards = audit_here(*[row._replace(gradients=spoilt(row.gradients)) for row in TRAINED])
    assert [it.name for it in backwards if it.status == WRONG] == [row.backward_name for row in TRAINED]


@pytest.mark.parametrize(
    ("spoil", "detail"),
    [
        (lambda y: y * np.nan, "returns NaN or infinity"),
        (lambda y: y * 1.001, "is off by"),
        (lambda y: y[:1], r"returns float32 \[1, 6\], not float32 \[5, 6\]"),
        (lambda y: y.astype("float64"), "returns float64"),
    ],
)
def test_a_spoilt_result_is_wrong(audit_here, spoil, detail):
    (found,) = audit_here(ROWS["exp"]._replace(run=lambda paddle, x: spoil(x.exp())))
    assert found.status == WRONG
    assert re.match(detail, found.detail)


def test_only_plugin_devices_and_xpus_have_a_black_list():
    variables = [black_list_variable(device) for device in ("cpu", "gpu:1", "xpu:0", "sycl:0")]
    assert variables == [None, None, "XPU_BLACK_LIST", "CUSTOM_DEVICE_BLACK_LIST"]
