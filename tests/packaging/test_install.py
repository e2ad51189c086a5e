"""Installs this checkout as users would, into a folder that shadows the copy in the test environment."""

import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.processes import TESTS, run_python

PROGRAM = Path(__file__).with_name("programs") / "locate_and_explain.py"

CHECKOUT = TESTS.parent
LICENCE = (CHECKOUT / "LICENSE").read_text()


def install_and_run(source, target, pages=(), **environment):
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", target, source]
    subprocess.run(command, env={**os.environ, **environment}, cwd=target, check=True, timeout=900)
    result = run_python(PROGRAM, path=[target], arguments=pages)
    core, backend, *explanation = result.stdout.splitlines()
    assert Path(core).is_relative_to(target)
    assert Path(backend).is_relative_to(target)
    return "\n".join(explanation), result.stderr


@pytest.mark.large
@pytest.mark.parametrize("source", ["*-abi3-*.whl", "*.tar.gz", "git"])
def test_each_kind_of_install_has_the_cpu_kernels(source, tmp_path):
    """`make test-dist` builds the files first."""
    (found,) = [f"git+{CHECKOUT.as_uri()}"] if source == "git" else (CHECKOUT / "dist").glob(source)
    without_compiler = {"CXX": str(tmp_path / "no-compiler")} if source.endswith(".whl") else {}
    explanation, _ = install_and_run(found, tmp_path, [CHECKOUT / "README.md"], **without_compiler)
    assert explanation.startswith("rms_norm on cpu: cpu")
    assert (tmp_path / "normdispatch" / "py.typed").exists()
    assert [it.read_text() for it in tmp_path.glob("*.dist-info/licenses/*")] == [LICENCE]


def test_without_a_compiler_the_install_succeeds_and_says_so(tmp_path):
    explanation, warnings = install_and_run(str(CHECKOUT), tmp_path, CXX=str(tmp_path / "no-compiler"))
    assert explanation.startswith("rms_norm on cpu: composed")
    assert "install GCC or Clang" in explanation
    assert warnings.count("the cpu backend is off") == 1


def test_the_licence_is_installed():
    assert importlib.metadata.distribution("normdispatch").read_text("licenses/LICENSE") == LICENCE


def test_paddle_is_required_only_by_the_cpu_extra():
    requirements = [line for line in importlib.metadata.requires("normdispatch") if "paddle" in line]
    assert len(requirements) == 1
    assert 'extra == "cpu"' in requirements[0]
