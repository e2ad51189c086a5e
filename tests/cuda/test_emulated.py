"""The kernels' own sources on the CPU, under sanitizers, behind a stand-in driver. That needs a new process."""

from pathlib import Path

import pytest
from shim_build import shim_environment

from support.processes import run_python

HERE = Path(__file__).parent
EMULATED = HERE / "emulated"


def run_tests(names, *, with_paddle=False):
    # Capturing at the level of files would lose a sanitizer's last words.
    arguments = ["-q", "--tb=short", "--capture=sys", "-p", "no:cacheprovider"]
    if not with_paddle:
        arguments += ["--confcutdir", str(EMULATED), "-o", "filterwarnings="]
    arguments += [str(EMULATED / f"on_{name}.py") for name in names]
    run_python("import pytest; exit(pytest.main())", arguments=arguments, path=[HERE], **shim_environment())


def test_the_kernels_and_the_launcher_without_paddle():
    run_tests(["kernels", "offsets", "shim", "driver"])


def test_the_paddle_adapter():
    run_tests(["adapter"], with_paddle=True)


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
    result = run_python(source, check=False, path=[HERE], **shim_environment())
    assert result.returncode != 0
    assert complaint in result.stderr
