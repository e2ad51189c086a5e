import subprocess
from dataclasses import replace

import pytest

from normdispatch.diagnostics import advice as advice_module
from normdispatch.diagnostics.advice import Adviser
from normdispatch.diagnostics.audit import audit_primitives, list_kernels
from normdispatch.diagnostics.cure import DeviceKernel, Kernels
from normdispatch.diagnostics.findings import NATIVE, UNTESTED, Advice, Cell, Primitive
from normdispatch.diagnostics.render.report import lay_out_advice, shell_line
from normdispatch.diagnostics.workers import Workers
from normdispatch.errors import CURE_FOR_VIEWS
from normdispatch.testing.findings import CRASH, HANG, OK, WRONG, Loss
from support.devices import device_environment
from support.processes import run_python

DISABLE, BLACK_LIST = "NORMDISPATCH_DISABLE", "CUSTOM_DEVICE_BLACK_LIST"


def cell(status, backend, op="rms_norm", phase="forward"):
    return Cell(op, "float32", phase, status, backend, faulty_op=None if status in (OK, UNTESTED) else op)


def find_advice(device, cells, primitives, rerun):
    names = {"elementwise_add": "add", "elementwise_mul": "multiply", "fill_any": "fill"}
    kernels = Kernels(device, [DeviceKernel(*it, is_on_cpu=True) for it in names.items()])
    return Adviser(Workers(), device, kernels, rerun).advise(cells, primitives)


class Backends:
    """A rerun in which the first backend that is not disabled gives a cell its status."""

    def __init__(self, **ladders):
        self.ladders, self.runs = ladders, []

    def __call__(self, workers, cells):
        disabled = workers.environment.get(DISABLE, "").split(",")
        self.runs.append([f"{it.op} {it.phase}" for it in cells])
        return [self.measure(it, disabled) for it in cells]

    def measure(self, old, disabled):
        for backend, status in self.ladders[old.op]:
            if f"{backend.partition('.')[0]}:{old.op}" not in disabled:
                status = UNTESTED if old.phase == "backward" and status != OK else status
                return cell(status, backend, old.op, old.phase)
        return replace(old, backend=None)


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for variable in (DISABLE, BLACK_LIST):
        monkeypatch.delenv(variable, raising=False)


def test_a_failure_that_the_guard_handled_needs_no_advice():
    handled = replace(cell(OK, "cpu"), losses=(Loss("acme", "returned NaN", "failed"),))
    assert find_advice("cpu", [handled], [Primitive("add", NATIVE)], Backends()) is None


def test_backends_are_disabled_until_one_works_and_the_users_entries_stay(monkeypatch):
    monkeypatch.setenv(DISABLE, "other")
    rerun = Backends(rms_norm=[("acme", CRASH), ("composed.bmm", WRONG), ("host", OK)])
    cells = [cell(CRASH, "acme"), cell(UNTESTED, None, phase="backward"), cell(OK, "cpu", "mask_add")]
    advice = find_advice("cpu", cells, [], rerun)
    assert advice == Advice({DISABLE: "other,acme:rms_norm,composed:rms_norm"}, ("rms_norm float32 forward",))
    assert rerun.runs == [["rms_norm forward", "rms_norm backward"]] * 2


def test_a_useless_entry_is_dropped_and_the_rest_is_tried_without_repeating_a_hang():
    rerun = Backends(rms_norm=[("acme", CRASH), ("cpu", OK)], mask_add=[("acme", HANG)])
    advice = find_advice("cpu", [cell(CRASH, "acme"), cell(HANG, "acme", "mask_add")], [], rerun)
    assert advice == Advice({DISABLE: "acme:rms_norm"}, ("rms_norm float32 forward",), ("mask_add float32 forward",))
    assert rerun.runs == [["rms_norm forward", "mask_add forward"], ["rms_norm forward"]]


def test_a_fault_without_a_cure_is_reported_as_such():
    advice = find_advice("gpu:0", [], [Primitive("add", WRONG)], Backends())
    assert advice == Advice({}, (), ("add",))
    assert "export" not in " ".join(block.text for block in lay_out_advice("Advice", advice, False))


def test_a_kernel_that_views_need_is_never_listed():
    assert find_advice("npu:0", [], [Primitive("fill_", WRONG)], Backends()) == Advice({}, (), ("fill_",))


def test_composed_is_disabled_if_the_black_list_does_not_help(monkeypatch):
    broken = (Primitive("multiply", WRONG),)
    monkeypatch.setattr(advice_module, "audit_primitives", lambda *arguments: broken)
    rerun = Backends(rms_norm=[("composed", CRASH), ("host", OK)])
    advice = find_advice("npu:0", [cell(CRASH, "composed")], broken, rerun)
    assert advice == Advice({DISABLE: "composed:rms_norm"}, ("rms_norm float32 forward",), ("multiply",))


def test_the_black_list_cures_a_device_and_the_composed_op_that_crashed_on_it():
    def rerun(workers, cells):
        script = "import paddle, normdispatch as nd; nd.rms_norm(paddle.ones([64, 64])); print(nd.stats())"
        result = run_python(script, check=False, **workers.environment)
        return [cell(OK if result.returncode == 0 and "composed" in result.stdout else CRASH, "composed")]

    faults = "multiply:large=crashes,divide:always=raises,rsqrt_grad:always=wrong,softmax:always=wrong,"
    faults += "matmul:never=none,bmm:never=none,add:never=none,subtract:never=none,rsqrt:never=none"
    workers = Workers(device_environment("npu", faults, opaque=True) | {BLACK_LIST: "softmax"})
    cells = rerun(workers, ())
    assert cells[0].status == CRASH
    with workers as workers:
        adviser = Adviser(workers, "npu:0", list_kernels(workers, "npu:0"), rerun)
        advice = adviser.advise(cells, audit_primitives(workers, "npu:0"))
    assert advice == Advice(
        {BLACK_LIST: "softmax,elementwise_mul,elementwise_div,rsqrt,rsqrt_grad"},
        ("multiply", "divide", "rsqrt backward", "rms_norm float32 forward"),
        ("contiguous", "slice backward"),
        (CURE_FOR_VIEWS,),
    )


def test_a_shell_reads_the_line_back_unchanged():
    awkward = 'it\'s $HOME; `true` "a b"'
    line = shell_line({DISABLE: awkward, BLACK_LIST: "matmul_v2,bmm"})
    assert line.endswith(f" {BLACK_LIST}=matmul_v2,bmm")
    assert subprocess.check_output(["sh", "-c", f"{line}; printenv {DISABLE}"], text=True) == f"{awkward}\n"
