"""Where the backend cannot run, it says why, and calls succeed."""

import ctypes.util

import pytest

from support.processes import run_python

CALL_AND_REPORT = """
import sys, paddle, normdispatch as nd
from normdispatch.diagnostics.probes.survey import survey

{setup}
x = paddle.to_tensor([[3.0, 4.0]])
assert paddle.allclose(nd.rms_norm(x), paddle.to_tensor([[0.848528, 1.131371]]))
(backend,) = (backend for backend in survey().backends if backend.name == "cuda")
assert not backend.offers
print(*backend.problems)
print(nd.explain(nd.rms_norm, x))
"""
CUDA_BUILD = "paddle.is_compiled_with_cuda = lambda: True"


def test_a_paddle_without_cuda_loads_nothing_of_cuda_and_the_report_says_so():
    source = CALL_AND_REPORT.format(setup="") + (
        "assert not [name for name in sys.modules if name.startswith('cuda.')]\n"
        "libraries = open('/proc/self/maps').read()\n"
        "assert 'libcuda.so' not in libraries and 'libnvrtc' not in libraries\n"
    )
    assert run_python(source).stdout.count("this Paddle is not built for NVIDIA's CUDA") == 2


@pytest.mark.skipif(ctypes.util.find_library("cuda") is not None, reason="this machine has a driver")
def test_without_a_driver():
    assert run_python(CALL_AND_REPORT.format(setup=CUDA_BUILD)).stdout.count("no working NVIDIA driver") == 2


def test_without_the_bindings():
    setup = f"{CUDA_BUILD}; sys.modules['cuda.bindings'] = None"
    assert run_python(CALL_AND_REPORT.format(setup=setup)).stdout.count("install normdispatch[cuda12] or") == 2
