"""The doctor changes nothing and leaves nothing behind, however it ends."""

import functools
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from support.doctor import PROGRAMS, doctor_command, faults_in, restricted, run_once, state_of

GELU = "gelu:always=off10"
OLD_FILES = "best.pt", "results.json", "train.log", "cache.npy", "model.pdparams", "output/a.safetensors", "net.json"


@pytest.fixture
def project(tmp_path):
    """It is the working folder, with the doctor's temporary files beside it."""
    for name in OLD_FILES:
        (path := tmp_path / "my project" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("a month of training")
    (tmp_path / "temporary").mkdir()
    before = state_of(tmp_path)
    yield tmp_path / "my project"
    wait_until(lambda: not any((tmp_path / "temporary").iterdir()))
    assert {path: it for path, it in state_of(tmp_path).items() if path.name != "my script.py"} == before


def start(project, faults, *words, rights=None, **options):
    command = doctor_command(faults, "--json", *words)
    command["env"]["TMPDIR"] = str(project.parent / "temporary")
    command |= {"args": [*(restricted(rights) if rights else []), *command["args"]], "cwd": project}
    # A shell starts a background job, which this test may be, with the signal ignored.
    heed = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen(**command, **pipes, text=True, preexec_fn=heed, **options)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("rights", [None, "container"])
def test_a_script_that_clears_and_saves_is_examined_and_every_file_stays(project, rights):
    doctor = start(project, "gelu:never=none", PROGRAMS / "careless.py", rights=rights)
    printed, log = doctor.communicate("32\n")
    if rights and "Landlock: " in log:
        pytest.skip(log)
    assert doctor.returncode == 0, log
    found = json.loads(printed)
    assert (found["faults"], found["advice"]) == ([], None)
    assert "after 2 steps" in found["notes"][0]
    assert not rights or any("allows no overlay" in note for note in found["notes"])


def test_where_nothing_can_stop_a_write_the_script_is_not_run(project):
    doctor = start(project, GELU, PROGRAMS / "careless.py", rights="old kernel")
    printed, log = doctor.communicate()
    assert (doctor.returncode, printed) == (2, "")
    assert "so it was not run" in log
    assert "Run 1" not in log


def test_work_in_another_python_is_followed_and_cured(project, script):
    source = f"""
        import os, subprocess, sys
        if sys.argv[1:]:
            own = {{name: value for name, value in os.environ.items() if "DEVICE" in name}}
            words = [sys.executable, {str(PROGRAMS / "model.py")!r}, "save", "model.pdparams"]
            os.execve(sys.executable, words, own | {{"CUSTOM_DEVICE_BLACK_LIST": "tanh"}})
        subprocess.run([sys.executable, __file__, "child"], env=os.environ | {{"PYTHONPATH": ""}})
    """
    found = json.loads(start(project, "gelu:always=aborts,tanh:always=wrong", script(source)).communicate()[0])
    assert faults_in(found) == {"gelu": ("crash", "Sequential.3", "forward")}
    assert found["advice"]["variables"] == {"CUSTOM_DEVICE_BLACK_LIST": "tanh,gelu"}


def test_an_environments_own_sitecustomize_still_runs(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("OWN = True")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    run = run_once("-c", "import sys; assert sys.modules['sitecustomize'].OWN")
    assert (run.failure, run.output) == (None, "")


def test_a_forked_process_is_followed(script):
    source = """
        import multiprocessing, paddle
        multiprocessing.get_context("fork").Process(target=lambda: paddle.nn.GELU()(paddle.ones([3]))).start()
    """
    run = run_once(script(source))
    assert ([key.layer for key in run.records], run.trouble) == (["GELU"], None)


def test_a_forked_process_that_dies_has_crashed(script):
    source = """
        import multiprocessing, os, paddle
        work = lambda: (paddle.nn.GELU()(paddle.ones([3])), os.abort())
        multiprocessing.get_context("fork").Process(target=work).start()
    """
    assert run_once(script(source)).trouble.status == "crash"


def shared_memory_of(doctor):
    """Return what the doctor's processes have mapped there."""
    mapped = set()
    for process in psutil.Process(doctor.pid).children(recursive=True):
        try:
            mapped |= {it.path for it in process.memory_maps() if it.path.startswith("/dev/shm/")}
        except psutil.Error:
            continue
    return mapped


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    ("number", "rights"),
    [(signal.SIGINT, None), (signal.SIGTERM, "container"), (signal.SIGKILL, None), (signal.SIGKILL, "container")],
)
def test_a_signal_leaves_no_process_and_no_shared_memory(project, script, number, rights):
    source = """
        import os, subprocess, sys, time
        from multiprocessing.shared_memory import SharedMemory
        open("best.pt", "w").close()
        subprocess.run(["setsid", "--fork", "sleep", "600"])
        open(f"/dev/shm/paddle_{os.getpid()}_7", "w").close()
        segment = SharedMemory(create=True, size=4096)
        time.sleep(600)
    """
    with start(project, GELU, script(source), rights=rights) as doctor:
        try:
            wait_until(lambda: doctor.poll() is not None or shared_memory_of(doctor))
            segments, processes = shared_memory_of(doctor), psutil.Process(doctor.pid).children(recursive=True)
            assert "sleep" in [it.name() for it in processes]
        finally:
            doctor.send_signal(number)
        printed = doctor.stdout.read()
    if number == signal.SIGKILL:
        wait_until(lambda: not any(map(is_running, processes)))
    else:
        assert (doctor.returncode, json.loads(printed)["is_complete"]) == (128 + number, False)
    assert not any(map(is_running, processes))
    segments |= {f"/dev/shm/paddle_{it.pid}_7" for it in processes}
    assert not any(map(os.path.exists, segments))


def test_an_interrupted_doctor_prints_what_it_has_found(project):
    with start(project, GELU, PROGRAMS / "model.py", "infer") as doctor:
        next(line for line in doctor.stderr if "confirming the black list" in line)
        doctor.terminate()
        found = json.loads(doctor.stdout.read())
    assert faults_in(found) == {"gelu": ("wrong", "Sequential.3", "forward")}
    assert (doctor.returncode, found["advice"]) == (143, None)
    assert "interrupted" in found["notes"][0]


def test_from_python_a_signal_still_has_its_usual_effect(script):
    program = "import sys, normdispatch as nd; nd.doctor(sys.argv[1])"
    command = [sys.executable, "-c", program, script("import time; time.sleep(600)")]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=Path(__file__).parent) as caller:
        next(line for line in caller.stderr if line.startswith("Run 1"))
        caller.terminate()
        assert "interrupted" in caller.stderr.read()
    assert caller.returncode == -signal.SIGTERM


def test_endless_or_silent_input_holds_nothing_up(project, script):
    with start(project, GELU, script("print('reads nothing')")) as doctor:
        assert doctor.wait() == 2
    with subprocess.Popen(["yes"], stdout=subprocess.PIPE) as endless:
        command = doctor_command(GELU, script("print(input() + input())"))
        ended = subprocess.run(**command, stdin=endless.stdout, capture_output=True, text=True)
        endless.kill()
    assert "  yy\n" in ended.stderr
