"""A bug that the sanitizers find stops its process, so each of these has a new one."""

from pathlib import Path

import pytest
from shim_build import shim_environment

from support.processes import run_python

HERE = Path(__file__).parent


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
