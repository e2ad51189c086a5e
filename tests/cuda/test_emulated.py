"""The kernels' own sources on the CPU, behind a stand-in driver. Only a new process can be given that."""

from pathlib import Path

import pytest
from shim_build import shim_environment

from support.processes import run_python

HERE = Path(__file__).parent
EMULATED = HERE / "emulated"


def run_tests(names, *, sanitized, with_paddle=False):
    # Capturing at the level of files would lose a sanitizer's last words.
    arguments = ["-q", "--tb=short", "--capture=sys", "-p", "no:cacheprovider"]
    if not with_paddle:
        arguments += ["--confcutdir", str(EMULATED), "-o", "filterwarnings="]
    arguments += [str(EMULATED / f"on_{name}.py") for name in names]
    run_python(f"import pytest; exit(pytest.main({arguments}))", path=[HERE], **shim_environment(sanitized))


def test_the_kernels_under_the_sanitizers():
    run_tests(["kernels", "offsets", "shim"], sanitized=True)


def test_the_launcher_without_paddle():
    run_tests(["driver"], sanitized=False)


def test_the_paddle_adapter():
    run_tests(["adapter"], sanitized=False, with_paddle=True)


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("reads_past_the_end", "heap-buffer-overflow"),
        ("writes_past_shared_memory", "global-buffer-overflow"),
        ("loads_an_unaligned_vector", "misaligned address"),
    ],
)
def test_the_sanitizers_stop_a_planted_bug(name, complaint):
    source = f"import emulation as e; e.driver.compile_kernel = e.name_only; e.run_planted({name!r})"
    result = run_python(source, check=False, path=[HERE], **shim_environment(sanitized=True))
    assert result.returncode != 0
    assert complaint in result.stderr
