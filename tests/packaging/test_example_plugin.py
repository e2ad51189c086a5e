"""Installs the example plugin with pip, into a folder that only these tests' processes see."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.processes import TESTS, python_command, run_python

PROGRAM = Path(__file__).with_name("programs") / "train_twice.py"

EXAMPLE = TESTS.parent / "plugins" / "normdispatch-example"

# Copies of the example that went wrong, by entry point: a text, its replacement, and the cause to be reported.
BROKEN = {
    "driverless": ("import normdispatch as nd", "import a_missing_driver", "No module named 'a_missing_driver'"),
    "twin": ('backend="example"', 'backend="example", priority=500', "'example' belongs to another plugin"),
    "newer": ('backend="example"', 'backend="newer", contract=99', "contract 99"),
}


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    target = tmp_path_factory.mktemp("example")
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", target, EXAMPLE]
    subprocess.run(command, cwd=target, check=True, timeout=900)
    return target


@pytest.fixture(scope="module")
def broken(example, tmp_path_factory):
    target = tmp_path_factory.mktemp("broken")
    for name, (old, new, _) in BROKEN.items():
        hook = shutil.copytree(example / "normdispatch_example", target / f"plugin_{name}") / "__init__.py"
        hook.write_text(hook.read_text().replace(old, new))
        metadata = target / f"plugin_{name}-1.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: plugin_{name}\nVersion: 1\n")
        (metadata / "entry_points.txt").write_text(f"[normdispatch]\n{name} = plugin_{name}\n")
    return target


def run_module(*arguments, path):
    command = {**python_command("", path=path), "args": [sys.executable, "-m", *arguments]}
    result = subprocess.run(**command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def test_it_is_chosen_beside_broken_plugins_that_each_get_one_warning(example, broken):
    result = run_python(PROGRAM, path=[example, broken])
    forward, backward, reasons = json.loads(result.stdout.splitlines()[-1])
    assert forward == backward == [["rms_norm", "example", 2]]
    assert reasons["cpu"] == "ranks below example"
    for name, (*_, cause) in BROKEN.items():
        (warning,) = [line for line in result.stderr.splitlines() if f"skipped the plugin {name!r}" in line]
        assert cause in warning


def test_without_its_library_it_says_so_and_cpu_serves(example, tmp_path):
    shutil.copytree(example, tmp_path, ignore=shutil.ignore_patterns("*.so"), dirs_exist_ok=True)
    forward, backward, reasons = json.loads(run_python(PROGRAM, path=[tmp_path]).stdout.splitlines()[-1])
    assert forward == backward == [["rms_norm", "cpu", 2]]
    assert reasons["example"].startswith("unavailable: its library does not load")


def test_its_own_tests_pass(example, tmp_path):
    tests = shutil.copytree(EXAMPLE / "tests", tmp_path / "tests")  # away from our pytest settings
    assert "2 passed" in run_module("pytest", tests, path=[example]).stdout


def test_check_passes_it_beside_broken_plugins(example, broken):
    assert "PASSED: example" in run_module("normdispatch", "check", "example", path=[example, broken]).stdout


def test_the_report_shows_it_and_each_broken_plugin(example, broken):
    result = run_module("normdispatch", "report", "--json", "--op", "rms_norm", path=[example, broken])
    report = json.loads(result.stdout)
    problems = {plugin["name"]: plugin["problem"] for plugin in report["machine"]["plugins"]}
    assert problems["example"] is None
    for name, (*_, cause) in BROKEN.items():
        assert cause in problems[name]
    (backend,) = [backend for backend in report["machine"]["backends"] if backend["name"] == "example"]
    assert backend["tested_on"] == "x86-64 CPUs"
    cells = [cell for cell in report["devices"][0]["cells"] if cell["dtype"] == "float32"]
    assert [(cell["status"], cell["backend"]) for cell in cells] == [("ok", "example")] * 2
