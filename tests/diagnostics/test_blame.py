"""Faults that take more than one call, or more than one kernel, to pin down."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import paddle
import pytest

from normdispatch.ops.batch_norm import steps
from normdispatch.testing import check_case
from normdispatch.testing.trials import trials_of
from support import kernels
from support.processes import TESTS

PROGRAMS = Path(__file__).with_name("programs")


def test_a_buffer_that_is_returned_twice_fails(register):
    buffer = paddle.zeros([5, 7])

    def forward(x, weight, epsilon):
        buffer.copy_(kernels.forward(x, weight, epsilon), True)
        return buffer.detach()

    register(forward)
    with pytest.raises(AssertionError, match="a second call changed y"):
        check_case("acme", "rms_norm/5x7-float32")


def test_a_prepared_function_that_keeps_its_first_input_fails(register):
    def prepare(call):
        seen = []
        return lambda x, weight, epsilon: kernels.forward((seen.append(x), seen[0])[1], weight, epsilon)

    register(prepare, features=["prepare"])
    with pytest.raises(AssertionError, match="y is wrong"):
        check_case("acme", "rms_norm/5x7-float32")


def test_a_supports_that_raises_is_no_refusal(register):
    register(kernels.forward, supports=lambda call: call.inputs["x"].shape[5])
    with pytest.raises(AssertionError, match=r"RAISES(.|\n)*supports\(\) failed: IndexError"):
        check_case("acme", "rms_norm/5x7-float32")


def test_the_fault_of_an_own_graph_is_a_fault_of_the_backward(register):
    register(lambda x, weight, epsilon: kernels.forward(x.detach(), weight, epsilon) + 0 * x, differentiable=True)
    with pytest.raises(AssertionError, match="WRONG: rms_norm/5x7-float32, backward"):
        check_case("acme", "rms_norm/5x7-float32")


def test_of_several_steps_the_one_at_fault_is_blamed(register):
    def normalise(*arguments):
        y = steps.normalise(*arguments)
        y[3, 30, 5, 5] = 100  # where the guard does not look
        return y

    register(normalise, "batch_norm.normalise")
    (trial,) = trials_of("batch_norm/8x64x14x14-float32", paddle.CPUPlace(), None)
    assert (trial.status, trial.backend, trial.op) == ("wrong", "acme", "batch_norm.normalise")


def command(folder, *arguments):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(folder), str(TESTS)])}
    return {"args": [sys.executable, "-m", "normdispatch", *arguments], "env": environment, "cwd": folder, "text": True}


def test_a_plugin_that_is_fatal_to_load_spoils_no_other_and_a_skipped_kernel_fails_the_check(tmp_path):
    (tmp_path / "boom.py").write_text("import os; os.abort()")
    shutil.copy(PROGRAMS / "typo.py", tmp_path)
    (metadata := tmp_path / "boom-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: boom\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[normdispatch]\nboom = boom\ntypo = typo\n")
    result = subprocess.run(**command(tmp_path, "check", "typo", "--json", "--op", "rms_norm"), capture_output=True)
    found = json.loads(result.stdout)
    assert (result.returncode, found["failures"], found["cases_run"] > 0) == (1, [], True)
    assert "unknown feature 'biass'" in found["notes"][0]
    assert ["SIGABRT" in it["problem"] for it in found["machine"]["plugins"] if it["name"] == "boom"] == [True]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can end a child with its parent")
def test_a_hung_child_does_not_outlive_a_killed_parent(tmp_path):
    shutil.copy(PROGRAMS / "hang.py", tmp_path)
    parent = subprocess.Popen(**command(tmp_path, "--import", "hang"))
    while not (tmp_path / "pid").is_symlink():
        assert parent.poll() is None
        time.sleep(0.05)
    parent.send_signal(signal.SIGKILL)
    parent.wait()
    state = Path("/proc", os.readlink(tmp_path / "pid"), "stat")
    deadline = time.monotonic() + 60
    while state.exists() and ") Z" not in state.read_text():
        assert time.monotonic() < deadline
        time.sleep(0.05)
