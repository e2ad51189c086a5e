"""`normdispatch run` starts a script unchanged, and every Python of it is guarded."""

import os
import signal
import subprocess
import sys

import pytest

from support.devices import device_environment

HALF_PRODUCT = "import paddle; x = paddle.ones([2, 2], 'float16'); print(float((x @ x).sum()))"


def command(*words):
    return [sys.executable, "-m", "normdispatch", "run", *map(str, words)]


@pytest.fixture
def run(tmp_path):
    folder = tmp_path / "a folder"
    folder.mkdir()

    def run(source, *arguments, words=("my script.py",), given="", **variables):
        for name in "my script.py", "my_module.py":
            (folder / name).write_text(source)
        options = {"cwd": folder, "env": os.environ | variables, "capture_output": True, "text": True, "timeout": 120}
        return subprocess.run(command(*words, *arguments), input=given, **options)

    return run


@pytest.mark.parametrize("words", [["my script.py"], ["-m", "my_module"]])
def test_arguments_input_and_the_exit_code_pass_through(run, words):
    source = "import sys; print(__name__, sys.argv[1:], input(), 'paddle' in sys.modules); sys.exit(7)"
    result = run(source, "--help", "--", "-m", "a b", words=words, given="hello\n")
    assert (result.returncode, result.stdout, result.stderr) == (
        7,
        "__main__ ['--help', '--', '-m', 'a b'] hello False\n",
        "",
    )


def test_a_signal_reaches_the_script(tmp_path):
    (script := tmp_path / "waits.py").write_text("import time; print(flush=True); time.sleep(60)")
    with subprocess.Popen(command(script), stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
    assert process.returncode == -signal.SIGTERM


def test_it_needs_a_script(run):
    result = run("", words=[])
    assert (result.returncode, "run needs a script" in result.stderr) == (2, True)


@pytest.mark.parametrize("first", ["pass", "import normdispatch.nn", "from normdispatch import rms_norm"])
def test_it_is_in_force_whatever_imports_paddle(run, first):
    result = run(f"{first}; {HALF_PRODUCT}")
    assert (result.stdout, "normdispatch" in result.stderr) == ("8.0\n", False)


def test_children_inherit_it(run):
    assert run(f"import subprocess, sys; subprocess.run([sys.executable, '-c', {HALF_PRODUCT!r}])").stdout == "8.0\n"


def test_it_ends_with_what_fell_back_and_what_that_cost(run):
    source = "import paddle; print([paddle.tanh(paddle.to_tensor([0.0, 20.0])).tolist() for _ in range(3)][0])"
    result = run(source, **device_environment("acme", "tanh:always=off10"))
    assert result.stdout == "[0.0, 1.0]\n"
    assert result.stderr.count("DispatchWarning") == 1
    assert result.stderr.splitlines()[-1].startswith("  paddle.tanh: 3 calls took 0.0")


@pytest.mark.parametrize(("fault", "number"), [("crashes", signal.SIGSEGV), ("aborts", signal.SIGABRT)])
@pytest.mark.parametrize("start", ["pass", "paddle.disable_signal_handler()"])
def test_a_crash_names_the_kernel_and_the_setting_that_avoids_it(run, fault, number, start):
    source = f"import paddle; {start}; print(paddle.nn.functional.relu(paddle.to_tensor([-1.0, 2.0])).tolist())"
    device = device_environment("acme", f"relu:always={fault}")
    result = run(source, **device)
    assert result.returncode == -number
    assert "crashed inside the kernel of paddle.relu" in result.stderr
    name, value = next(it for it in result.stderr.split() if it.startswith("NORMDISPATCH_")).split("=")
    assert run(source, **device, **{name: value}).stdout == "[0.0, 2.0]\n"


def test_the_ranks_of_a_launch_inherit_it(run):
    words = "-m", "paddle.distributed.launch", "--host", "127.0.0.1", "my script.py"
    result = run(f"{HALF_PRODUCT}; print('done')", words=words)
    assert "8.0\ndone" in result.stdout, result.stderr
