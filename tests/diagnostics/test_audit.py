import re
from pathlib import Path

import numpy as np
import pytest
from paddle.base import core

from normdispatch.diagnostics.audit import audit_primitives, black_list_variable
from normdispatch.diagnostics.children import CRASH, HANG, Children
from normdispatch.diagnostics.findings import CPU_FALLBACK, MISSING, NATIVE, RAISES, UNALLOCATED, WRONG
from normdispatch.diagnostics.probes import primitives as probe
from normdispatch.diagnostics.probes.primitive_table import ROWS
from support.devices import BROKEN_MATMUL, device_environment
from support.processes import run_python

PROGRAMS = Path(__file__).with_name("programs")

FAULTS = (
    f"{BROKEN_MATMUL},bmm:always=zeros,add:large=wrong,multiply:large=crashes,divide:always=raises,"
    "subtract:never=none,softmax:always=hangs,rsqrt_grad:always=wrong"
)
SPARED = {"CUSTOM_DEVICE_BLACK_LIST": "softmax,elementwise_mul"}
EXPECTED = {
    "matmul rank 3": (WRONG, "is off by"),
    "matmul rank 4": (UNALLOCATED, "returns a tensor without memory"),
    "bmm": (WRONG, "returns zeros"),
    "add": (WRONG, "on large tensors is off by"),
    "multiply": (CRASH, "on large tensors was killed by SIGSEGV"),
    "divide": (RAISES, "raises .*the divide kernel failed to launch"),
    "rsqrt backward": (WRONG, "is off by"),
    "softmax": (HANG, "did not finish in 3 s"),
    "contiguous": (MISSING, "needs a kernel"),
    "slice backward": (MISSING, "needs a kernel"),
}


def audit_of(faults, **variables):
    children = Children(device_environment("npu", faults, opaque=True) | variables, time_limit=3)
    return {primitive.name: primitive for primitive in audit_primitives(children, "npu:1")}


@pytest.fixture(scope="module")
def faulty():
    return audit_of(FAULTS)


def test_everything_is_native_on_the_cpu():
    found = audit_primitives(Children(), "cpu")
    assert [primitive for primitive in found if primitive.status != NATIVE] == []
    assert len(found) == sum(2 if row.gradients else 1 for row in ROWS.values())


def test_each_planted_fault_is_named_and_nothing_else_is_blamed(faulty):
    statuses = {name: primitive.status for name, primitive in faulty.items() if primitive.is_faulty}
    assert statuses == {name: status for name, (status, _) in EXPECTED.items()}
    for name, (_, detail) in EXPECTED.items():
        assert re.match(detail, faulty[name].detail), faulty[name]


def test_hidden_fallbacks_are_told_from_the_devices_own_kernels(faulty):
    assert {faulty[name].status for name in ("matmul rank 2", "matmul rank 3 by 2", "subtract")} == {NATIVE}
    assert {faulty[name].status for name in ("rsqrt", "sum", "where", "subtract backward")} == {CPU_FALLBACK}


def test_the_backward_of_a_faulty_forward_is_not_judged(faulty):
    assert "matmul rank 4 backward" not in faulty
    assert "matmul rank 2 backward" in faulty


def test_an_ops_other_forms_are_tried_after_a_crash_but_not_after_a_hang():
    found = audit_of(FAULTS.replace(BROKEN_MATMUL, "matmul:rank2=crashes,matmul:rank4=hangs"), **SPARED)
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
    assert strays == {"reshape": set(), "reshape backward": set()}  # Paddle gives these two to every device


@pytest.mark.parametrize(
    ("spoil", "detail"),
    [
        (lambda y: y * np.nan, "returns NaN or infinity"),
        (lambda y: y * 1.001, "is off by"),
        (lambda y: y[:1], r"returns float32 \[1, 6\], not float32 \[5, 6\]"),
        (lambda y: y.astype("float64"), "returns float64"),
    ],
)
def test_a_spoilt_result_is_wrong(monkeypatch, spoil, detail):
    notes = []
    monkeypatch.setattr(probe.worker, "note", notes.append)
    monkeypatch.setitem(ROWS, "exp", ROWS["exp"]._replace(run=lambda paddle, x: spoil(x.exp())))
    probe.audit("cpu", ["exp"], [])
    assert notes[-1]["found"]["status"] == WRONG
    assert re.match(detail, notes[-1]["found"]["detail"])


def test_only_plugin_devices_and_xpus_have_a_black_list():
    variables = [black_list_variable(device) for device in ("cpu", "gpu:1", "xpu:0", "sycl:0")]
    assert variables == [None, None, "XPU_BLACK_LIST", "CUSTOM_DEVICE_BLACK_LIST"]
