"""Where the backend cannot run, it says why, and calls succeed."""

import ctypes.util
from pathlib import Path

import pytest

from support.processes import run_python

PROGRAM = Path(__file__).with_name("programs") / "backend_off.py"


def test_a_paddle_without_cuda_loads_nothing_of_cuda_and_the_report_says_so():
    assert run_python(PROGRAM, arguments=["build"]).stdout.count("this Paddle is not built for NVIDIA's CUDA") == 2


@pytest.mark.skipif(ctypes.util.find_library("cuda") is not None, reason="this machine has a driver")
def test_without_a_driver():
    assert run_python(PROGRAM, arguments=["driver"]).stdout.count("no working NVIDIA driver") == 2


def test_without_the_bindings():
    assert run_python(PROGRAM, arguments=["bindings"]).stdout.count('pip install "cuda-bindings>=12.9,<13"') == 2
