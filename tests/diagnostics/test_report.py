import json
import os
import platform
import pty
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import paddle
import pytest

import normdispatch as nd
from normdispatch.diagnostics.findings import Advice, Cell, DeviceReport, Primitive
from normdispatch.diagnostics.render.results import Report
from normdispatch.testing.findings import Loss
from normdispatch.testing.machine import Backend, Machine, Plugin
from support import kernels
from support.devices import BROKEN_ACTIVATIONS, BROKEN_MATMUL, device_environment, run_on_device
from support.processes import TESTS

PROGRAMS = Path(__file__).with_name("programs")

COMMAND = [sys.executable, "-m", "normdispatch"]


def run(*arguments, cwd=TESTS, **environment):
    environment = {**os.environ, "PYTHONPATH": str(TESTS), **environment}
    return subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, env=environment, cwd=cwd, timeout=600)


def cells_of(result):
    assert (result.returncode, result.stderr) == (0, "")
    found = json.loads(result.stdout)
    (device,) = found["devices"]
    return found, device, {(cell["op"], cell["dtype"], cell["phase"]): cell for cell in device["cells"]}


def test_on_a_terminal_the_whole_report_fits_80_columns_with_progress_and_no_noise():
    reader, writer = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "80", "NO_COLOR": ""}
    process = subprocess.Popen(COMMAND, stdout=writer, stderr=writer, env=environment, cwd=TESTS)
    os.close(writer)
    output = b""
    with open(reader, "rb", buffering=0) as terminal, pytest.raises(OSError, match="Input/output"):  # noqa: PT012
        while True:
            output += terminal.read(4096)
    assert process.wait() == 0
    assert b"\x1b[32mcpu " in output
    progress, _, report = re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", output.decode()).partition("normdispatch 0.")
    assert "cpu: ops" in progress
    assert "Warning" not in progress + report
    assert max(map(len, report.splitlines())) <= 80
    assert re.search(r"^rms_norm bwd +cpu \de-7 +cpu \de-1\d +cpu \de-4 +cpu \de-3", report, re.MULTILINE)
    assert "Advice" not in report


def test_a_crash_and_a_hang_are_cells_and_the_advice_cures_them(tmp_path):
    shutil.copy(PROGRAMS / "acme.py", tmp_path)
    filters = ["--op", "RMS_norm, masked_mean", "--dtype", "fp32", "--dtype", "float64", "--import", "acme"]
    found, device, cells = cells_of(run("report", "--json", "--time-limit", "5", *filters, cwd=tmp_path))
    assert found["schema_version"] == 1
    assert {key: (cell["status"], cell["backend"]) for key, cell in cells.items()} == {
        ("rms_norm", "float32", "forward"): ("ok", "acme"),
        ("rms_norm", "float32", "backward"): ("crash", "acme"),
        ("rms_norm", "float64", "forward"): ("ok", "cpu"),
        ("rms_norm", "float64", "backward"): ("ok", "cpu"),
        ("masked_mean", "float32", "forward"): ("hang", "acme"),
        ("masked_mean", "float32", "backward"): ("untested", None),
        ("masked_mean", "float64", "forward"): ("ok", "cpu"),
        ("masked_mean", "float64", "backward"): ("ok", "cpu"),
    }
    assert "SIGABRT" in cells["rms_norm", "float32", "backward"]["detail"]
    wide = cells["rms_norm", "float64", "forward"]
    assert 0 < wide["error"] < 1e-13
    losses = {(loss["backend"], loss["reason"]) for loss in wide["losses"]}
    assert {
        ("acme", "returned zeros for y"),
        ("other", "unavailable: no driver"),
        ("host", "ranks below cpu"),
    } <= losses
    assert set(device["advice"]["variables"]["NORMDISPATCH_DISABLE"].split(",")) == {
        "acme:rms_norm",
        "acme:masked_mean",
    }
    assert not device["advice"]["uncured"]
    assert {"conv3d", "gelu", "tanh_grad"} & set(device["untried_kernels"]) == {"conv3d"}


def test_piped_the_report_is_plain_and_names_a_devices_faults():
    device = device_environment(faults=f"{BROKEN_MATMUL},{BROKEN_ACTIVATIONS}")
    result = run("--device", "custom_cpu", "--op", "attention.matmul", **device)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.isascii()
    assert "\x1b" not in result.stdout
    assert "Device cpu" not in result.stdout
    text = " ".join(result.stdout.split())
    assert "UNALLOCATED matmul rank 4" in text
    assert "WRONG matmul rank 3" in text
    assert re.search(r"composed failed in attention.matmul float32.*: returned an unallocated tensor", text)
    assert "WRONG gelu is off by" in text
    assert "WRONG tanh backward is off by" in text
    assert "CRASH relu on large tensors was killed by SIGABRT" in text
    assert re.search(r"did not try \d+ of the device's kernels.* normdispatch doctor", text)
    assert "No setting cured contiguous, slice backward. `normdispatch run your_script.py`" in text
    assert shlex.split(result.stdout.splitlines()[-1]) == [
        "export",
        "CUSTOM_DEVICE_BLACK_LIST=matmul_v2,relu,gelu,tanh,tanh_grad",
    ]


def test_a_crash_at_rank_0_a_missing_half_type_and_an_old_signature_are_reported_with_a_script(tmp_path):
    faults = "tanh:rank0=crashes,scale:never=none,contiguous:never=none,strided_copy:never=none,fill:never=none"
    words = "--json", "--device", "custom_cpu", "--op", "masked_mean", "--dtype", "fp32", "--save", tmp_path
    _, device, _ = cells_of(run(*words, **device_environment(faults=faults)))
    statuses = {it["name"]: it["status"] for it in (*device["primitives"], *device["variants"])}
    assert [statuses[it] for it in ("tanh", "tanh, 0-d", "bmm, bfloat16")] == ["native", "crash", "missing"]
    if paddle.__version__ >= "3.1":  # Several of Paddle 3.0's own kernels raise for an empty tensor.
        assert {status for name, status in statuses.items() if name.endswith(", empty")} <= {"native", "cpu fallback"}
    assert device["wrong_signatures"] == ["scale"]
    script = tmp_path / "tanh_crash.py"
    assert str(script) in device["reproducers"]
    assert run_on_device(script, faults=faults, check=False).returncode
    run_on_device(script, faults="tanh:never=none")


def test_the_function_follows_this_process_and_can_time(register):
    register(kernels.forward)
    nd.configure(disable="cpu:mask_add,acme")
    report = nd.report("cpu", ["rms_norm", "mask_add"], "float32", bench=True)
    (device,) = report.devices
    assert [cell.backend for cell in device.cells] == ["cpu", "cpu", "composed", "composed"]
    assert [(it.op, it.phase, it.backend) for it in device.timings if it.microseconds and it.composed_microseconds] == [
        (op, phase, backend)
        for op, backend in (("rms_norm", "cpu"), ("mask_add", "composed"))
        for phase in ("forward", "training")
    ]
    assert "registered for acme are not in this report" in str(report)
    assert "speed-up" in str(report)
    if platform.machine() == "x86_64" and "MKL_DEBUG_CPU_TYPE" not in os.environ:
        assert device.product_speed.variables == {"MKL_DEBUG_CPU_TYPE": "5"}


@pytest.mark.parametrize(
    ("arguments", "environment", "message"),
    [
        (["--op", "rms"], {}, "op: 'rms' is not one of rms_norm, add_rms_norm"),
        (["--dtype", "int8"], {}, "dtype: 'int8' is not one of float32"),
        (["--time-limit", "nan"], {}, "must be a number of seconds"),
        (["--device", "tpu"], {}, "device: 'tpu' is not one of cpu"),
        ([], {"NORMDISPATCH_DISABLE": "cpuu"}, "NORMDISPATCH_DISABLE: 'cpuu' is not one of"),
        (["--import", "no_such_plugin"], {}, "No module named 'no_such_plugin'"),
    ],
)
def test_bad_input_gets_one_clear_error(arguments, environment, message):
    result = run("report", *arguments, **environment)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_a_paddle_that_dies_on_import_is_named_with_its_last_words(tmp_path):
    (tmp_path / "paddle.py").write_text("import os; print('no firmware', flush=True); os.abort()")
    result = run("report", PYTHONPATH=str(tmp_path))
    assert result.returncode == 2
    assert "was killed by SIGABRT while importing Paddle" in result.stderr
    assert "no firmware" in result.stderr


def test_words_of_a_plugin_stay_text():
    words = "[red]a[/] | <b>*c*</b> `d` :smile:"
    backend = Backend("acme", (("cpu", "rms_norm", "float32"),), words, ())
    machine = Machine({"paddle": "3"}, {}, ("cpu",), (Plugin("acme", "acme 1.0", words),), (backend,))
    cell = Cell(
        "rms_norm", "float32", "forward", "raises", words, detail=words, losses=(Loss("acme", words, "refused"),)
    )
    advice = Advice({"NORMDISPATCH_DISABLE": "``` $(x)"}, ("add",))
    report = Report(machine, (DeviceReport("cpu", (cell,), (Primitive("add", "raises", words),), advice),))
    assert report.to_text(width=200).count(words) >= 6
    markdown = report.to_markdown()
    assert words not in markdown
    assert r"\[red\]a\[/\] \| \<b\>\*c\*\</b\> \`d\`" in markdown
    assert "acme 1.0" in markdown
    assert "````\nexport NORMDISPATCH_DISABLE='``` $(x)'\n````" in markdown
