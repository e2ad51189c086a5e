"""The doctor loses nothing, and says why where it cannot help."""

import functools
import json
import signal
import subprocess
import textwrap
import time

import pytest

import normdispatch as nd
from support.devices import run_on_device
from support.doctor import PROGRAMS, UNSTRIDED, diagnose, doctor_command, run_doctor

GELU = "gelu:always=off10"


@pytest.fixture
def script(tmp_path):
    def write(source):
        path = tmp_path / "my script.py"
        path.write_text(textwrap.dedent(source))
        return path

    return write


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["missing.py"], "there is no script missing.py"),
        (["python", "train.py"], "leave out `python`"),
        (["-m"], "name a script"),
        (["-m", "paddle.distributed.launch", "train.py"], "Run one rank"),
    ],
)
def test_words_that_cannot_run(words, message):
    with pytest.raises(nd.ScriptError, match=message):
        nd.doctor(words)


def test_a_rank_is_told_to_run_alone(monkeypatch):
    monkeypatch.setenv("PADDLE_TRAINERS_NUM", "2")
    with pytest.raises(nd.ScriptError, match="Run one rank"):
        nd.doctor(PROGRAMS / "model.py", "train")


@pytest.mark.parametrize("option", [{"steps": 0}, {"steps": 1.5}, {"time_limit": -1}])
def test_bad_options(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        nd.doctor(PROGRAMS / "model.py", **option)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("print(1)", "does not import Paddle"),
        ("import no_such_module", "No module named 'no_such_module'"),
        ("import paddle; paddle.nn.Linear(2, 2)(paddle.ones([3]))", "fails with every kernel on the CPU too"),
        ("import paddle; paddle.set_device('cpu'); paddle.nn.GELU()(paddle.ones([3]))", "never touches the device"),
        ("import paddle; paddle.ones([3])", "nothing to compare"),
        pytest.param(
            "import paddle; paddle.distributed.spawn(print, nprocs=2)", "Run one rank", marks=pytest.mark.large
        ),
        pytest.param(
            "import numpy, paddle; paddle.nn.GELU()(paddle.to_tensor(numpy.random.default_rng().random(99, 'f')))",
            "not repeatable",
            marks=pytest.mark.large,
        ),
    ],
)
def test_scripts_that_cannot_be_examined(script, source, message):
    result = run_doctor(GELU, script(source))
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.startswith("The script will run many times")
    assert message in result.stderr


def test_no_checkpoint_is_overwritten_from_python(tmp_path):
    checkpoint = tmp_path / "model.pdparams"
    checkpoint.write_text("a month of training")
    program = "import sys, normdispatch as nd; print(nd.doctor(*sys.argv[1:], steps=5).to_json())"
    result = run_on_device(program, faults="gelu:never=none", arguments=[PROGRAMS / "model.py", "save", checkpoint])
    assert "before paddle.save" in json.loads(result.stdout)["notes"][0]
    assert checkpoint.read_text() == "a month of training"


@pytest.mark.large
@pytest.mark.parametrize("saving", ["paddle.jit.save(layer, path, [x])", "atexit.register(paddle.save, x, path)"])
def test_no_other_way_of_saving_writes(script, tmp_path, saving):
    source = f"""
        import atexit, paddle
        layer, x, path = paddle.nn.GELU(), paddle.ones([3]), {str(tmp_path / "saved")!r}
        layer(x)
        {saving}
    """
    assert diagnose("gelu:never=none", script(source))["advice"] is None
    assert not list(tmp_path.glob("saved*"))


@pytest.mark.parametrize(
    "harm",
    [
        "shutil.rmtree(path.parent)",
        *(pytest.param(it, marks=pytest.mark.large) for it in ("path.unlink()", "paddle.save(x, open(path, 'wb'))")),
    ],
)
def test_a_script_cannot_clear_its_old_checkpoint_first(script, tmp_path, harm):
    checkpoint = tmp_path / "output" / "model.pdparams"
    checkpoint.parent.mkdir()
    checkpoint.write_text("a month of training")
    source = f"""
        import pathlib, shutil, paddle
        x, path = paddle.nn.GELU()(paddle.ones([3])), pathlib.Path({str(checkpoint)!r})
        {harm}
    """
    assert "before a change to a checkpoint" in diagnose("gelu:never=none", script(source))["notes"][0]
    assert checkpoint.read_text() == "a month of training"


@pytest.mark.large
@pytest.mark.parametrize(
    "source",
    [
        "x = paddle.randn([64, 64]); q = paddle.linalg.qr(x)[0]\nwhile True: print((x @ q @ q.T - x).max().item())",
        "import os; assert os.path.isabs(__file__); paddle.ones([1]).numpy()",
        "paddle.ones([1]).numpy()\ntry: open('no cache')\nexcept OSError: paddle.save({}, 'cache')",
    ],
    ids=["an endless loop that prints rounding", "its own path", "a save while it handles an error"],
)
def test_ordinary_scripts_raise_no_alarm(script, source):
    found = diagnose("matmul:never=none", script(f"import paddle\n{source}"), **UNSTRIDED)
    assert found["advice"] is None


@pytest.mark.large
def test_a_shared_activation_does_not_end_the_run(script):
    source = "import paddle; act = paddle.nn.Tanh(); paddle.nn.GELU()(act(act(act(paddle.ones([3])))))"
    assert [it["kernel"] for it in diagnose(GELU, script(source))["faults"]] == ["gelu"]


def test_an_interrupt_leaves_no_child(script, tmp_path):
    marker = tmp_path / "pids"
    source = f"""
        import os, pathlib, subprocess, sys, time
        helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        pathlib.Path({str(marker)!r}).write_text(f"{{os.getpid()}} {{helper.pid}}")
        time.sleep(600)
    """
    # A shell starts a background job, which this test may be, with the signal ignored.
    heed = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(**doctor_command(GELU, script(source)), preexec_fn=heed) as doctor:
        try:
            wait_until(lambda: marker.exists() and marker.read_text())
        finally:
            doctor.send_signal(signal.SIGINT)
    assert doctor.returncode == 130
    wait_until(lambda: not any(map(is_running, marker.read_text().split())))


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.parametrize(("faults", "layers"), [(GELU, ["Sequential.1"]), ("gelu:never=none", [])])
def test_without_a_black_list_the_first_layer_to_differ_is_named(faults, layers):
    program = """
        import sys, normdispatch as nd
        from normdispatch.diagnostics.doctor import examination
        examination.black_list_variable = lambda device: None  # This is so in a CUDA build.
        print(nd.doctor(sys.argv[1]).to_json())
    """
    found = json.loads(run_on_device(program, faults=faults, arguments=[PROGRAMS / "small.py"]).stdout)
    assert [(it["kernel"], it["layer"]) for it in found["faults"]] == [(None, it) for it in layers]
    assert "no black list" in found["notes"][0]
    assert "nd.op" in found["notes"][0]


def test_half_precision_is_compared_layer_by_layer():
    found = diagnose("softmax:always=off10", PROGRAMS / "small.py", "float16")
    assert [(it["kernel"], it["layer"]) for it in found["faults"]] == [(None, "Sequential.3")]
    assert "Run the script in float32" in found["notes"][0]
    assert not found["advice"]["variables"]
