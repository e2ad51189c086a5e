"""Each kind of sandbox leaves every file as it was, and lets an ordinary script do its work."""

import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import normdispatch as nd
from doctor.programs.harm import HARMS
from normdispatch.sandbox.sandbox import LANDLOCK, METHODS, OVERLAY, open_sandbox
from support.doctor import PROGRAMS, restricted, run_once, state_of
from support.processes import python_command

FOLDERS = "work", "home", "elsewhere, with: marks"


@pytest.fixture
def files(tmp_path, monkeypatch):
    """The working folder has a link to a folder elsewhere, and a file that is too large to be copied beforehand."""
    for folder in FOLDERS:
        (tmp_path / folder / "folders").mkdir(parents=True)
        for name in (*HARMS, "folders/inside"):
            (tmp_path / folder / name).write_text("a month of work")
    (tmp_path / "work/linked").symlink_to(tmp_path / FOLDERS[2])
    (tmp_path / "work/large").write_bytes(b"x" * 2**21)
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("FOLDERS", os.pathsep.join([".", "linked", "../home", str(tmp_path / "work")]))
    before = state_of(tmp_path)
    yield tmp_path
    assert state_of(tmp_path) == before


@pytest.fixture(params=METHODS)
def method(request):
    try:
        with open_sandbox([request.param]):
            return request.param
    except nd.ScriptError as error:
        assert "let a write through" not in str(error)  # noqa: PT017
        pytest.skip(str(error).splitlines()[-1])


def run_in(sandbox, *command, before=()):
    with sandbox.run(list(map(str, command)), os.environ) as (command, variables):
        return subprocess.run([*before, *command], env=variables, capture_output=True, text=True)


def test_without_a_sandbox_each_harm_is_real(tmp_path):
    (tmp_path / "folders").mkdir()
    for name in HARMS:
        (tmp_path / name).write_text("a month of work")
    before = state_of(tmp_path)
    subprocess.run([sys.executable, PROGRAMS / "harm.py"], cwd=tmp_path, env={"FOLDERS": "."}, check=True)
    after = state_of(tmp_path)
    assert {path.name for path in before if after.get(path, "gone") == before[path]} == {"sqlite", "folder"}
    assert tmp_path / "sqlite.db" in after
    assert tmp_path / "folders" not in after


@pytest.mark.parametrize("rights", ["own", "unprivileged"])
def test_no_harm_reaches_a_file(files, method, rights):
    with open_sandbox([method]) as sandbox:
        before = [] if rights == "own" else restricted(rights)
        assert "tried them all" in run_in(sandbox, sys.executable, PROGRAMS / "harm.py", before=before).stderr
    assert not sandbox.scratch.exists()


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("method", [LANDLOCK], indirect=True)
def test_nor_on_a_kernel_whose_landlock_misses_truncation(files, method, version):
    program = f"""if True:
        import runpy; from normdispatch.sandbox import landlock
        landlock.restrict([], {version}); runpy.run_path({str(PROGRAMS / "harm.py")!r}, run_name="__main__")
    """
    assert "tried them all" in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr


def test_every_run_can_do_ordinary_work_and_starts_afresh(files, method):
    with open_sandbox([method]) as sandbox:
        work = "cat open; echo new > open; rm -r folders; mkdir folders run1 ~/cache; mv remove moved; cat open moved"
        for _ in range(2):
            ended = run_in(sandbox, "/bin/sh", "-ec", f'{work}; mktemp >&2; echo > "$0/append"', files / FOLDERS[2])
            assert (ended.returncode, ended.stdout) == (0, "a month of worknew\na month of work"), ended.stderr


def test_python_can_also_write_large_files_and_move_folders(files, method):
    source = """if True:
        import os, pathlib, shutil, tempfile
        with open("large", "ab") as file:
            file.write(b"!")
        assert pathlib.Path("large").read_bytes() == b"x" * 2**21 + b"!"
        pathlib.Path("folders").rename("old")
        pathlib.Path("old/inside").replace("results")
        os.replace(tempfile.mkstemp()[1], "open")
        shutil.rmtree("linked/folders")
        pathlib.Path.home().joinpath("folders/inside").write_text("new")
        pathlib.Path("done").touch()
        shutil.copy2("done", "open")
        assert [open(it).read() for it in ("results", "../home/folders/inside")] == ["a month of work", "new"]
        assert not os.path.exists("folders") and not os.path.exists("linked/folders")
    """
    run = run_once("-c", source, methods=[method])
    assert (run.failure, run.ending, run.stopped) == (None, "", {}), run.output


def test_only_downloads_are_handed_to_the_next_run(files, method):
    with open_sandbox([method]) as sandbox:
        work = "ls ~/.paddlenlp ~/.features; mkdir -p ~/.paddlenlp ~/.features; touch ~/.paddlenlp/model ~/.features/x"
        assert run_in(sandbox, "/bin/sh", "-c", work).stdout == ""
        listed = run_in(sandbox, "/bin/sh", "-c", work).stdout.split()
    assert listed[-1:] == ([] if "memory" in method else ["model"])
    assert "x" not in listed


def test_a_cache_that_exists_stays_where_it_is(tmp_path, monkeypatch, method):
    (model := tmp_path / ".cache/huggingface/hub/model").parent.mkdir(parents=True)
    model.write_text("weights")
    monkeypatch.setenv("HOME", str(tmp_path))
    with open_sandbox([method]) as sandbox:
        for _ in range(2):
            assert run_in(sandbox, "/bin/sh", "-c", "cat ~/.cache/huggingface/hub/model").stdout == "weights"
    assert model.read_text() == "weights"


def test_a_file_in_shared_memory_is_as_safe(method):
    with open_sandbox([method]) as sandbox, tempfile.NamedTemporaryFile("w+", dir="/dev/shm", prefix="paddle_") as file:
        Path(file.name).write_text("a data set")
        assert run_in(sandbox, "/bin/sh", "-c", f"cat {file.name}; echo > {file.name}").stdout == "a data set"
        assert file.read() == "a data set"


def test_what_a_script_makes_in_shared_memory_is_thrown_away(method):
    folder = Path(f"/dev/shm/made-by-{os.getpid()}")
    run = run_once(
        "-c", f"import os; os.mkdir('{folder}'); open('{folder}/x', 'w'); open('{folder}.npy', 'w')", methods=[method]
    )
    assert not run.failure, run.output
    assert not list(folder.parent.glob(f"{folder.name}*"))


def test_a_script_may_clear_the_temporary_folder(tmp_path, monkeypatch, method):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    source = (
        f"import shutil; shutil.rmtree({str(tmp_path)!r}, ignore_errors=True); open('/dev/stderr', 'a').write('done')"
    )
    run = run_once("-c", source, methods=[method])
    assert (run.failure, run.output.split()[-1]) == (None, "done")


def test_a_walk_finds_every_file_of_a_large_data_set(tmp_path, monkeypatch, method):
    (tmp_path / "data/train/cats").mkdir(parents=True)
    for index in range(2100):
        (tmp_path / f"data/train/cats/{index}.jpg").touch()
    monkeypatch.chdir(tmp_path)
    for walk in "sum(len(it[2]) for it in os.walk('.'))", "len(list(pathlib.Path().rglob('*.jpg')))":
        assert run_once("-c", f"import os, pathlib; print({walk})", methods=[method]).output.split()[-1] == "2100"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder to any group")
def test_a_folder_of_another_group_can_be_written_without_privileges(tmp_path):
    (tmp_path / "shared").mkdir()
    os.chown(tmp_path / "shared", -1, 4242)
    program = "from support.doctor import run_once; print(run_once('-c', 'open(\"shared/x\", \"w\"); print(7)').output)"
    command = python_command(program)
    command["args"][:0] = restricted("unprivileged")
    assert subprocess.run(**command | {"cwd": tmp_path}, capture_output=True, text=True).stdout.split()[-1] == "7"


def test_a_refusal_that_is_not_the_sandboxs_is_a_failure(method):
    run = run_once("-c", "raise PermissionError(13, 'Permission denied', '/dev/davinci0')", methods=[method])
    assert "PermissionError" in run.failure.detail


def test_a_server_behind_a_socket_can_be_reached(method):
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as server:
        server.bind(f"{folder}/driver")
        server.listen()
        with open_sandbox([method]) as sandbox:
            program = f"import socket; socket.socket(socket.AF_UNIX).connect('{folder}/driver')"
            assert run_in(sandbox, sys.executable, "-c", program).stderr == ""


@pytest.mark.parametrize("method", [it for it in METHODS if OVERLAY not in it], indirect=True)
def test_a_write_that_cannot_be_diverted_is_stopped_and_named(files, method):
    log, results = files / "home/open", files / "home/append"
    source = f"""if True:
        try: open({str(log)!r}, "w")
        except OSError: pass
        open({str(results)!r}, "w")
    """
    run = run_once("-c", source, methods=[method])
    assert list(run.stopped)[-2:] == [str(log), str(results)]
    assert (run.failure, "a write that had to be stopped" in run.ending) == (None, True)
