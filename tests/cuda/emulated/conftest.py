"""The kernels' own sources on the CPU, under sanitizers, in processes that have the stand-in driver."""

import emulation
import pytest

from normdispatch_cuda import driver


@pytest.fixture(autouse=True)
def without_nvrtc(monkeypatch):
    monkeypatch.setattr(driver, "compile_kernel", emulation.name_only)
    emulation.take_events()


@pytest.fixture
def memory():
    return emulation.HostMemory()


@pytest.fixture(scope="session")
def large_card():
    return emulation.CheckedGpu(0)


@pytest.fixture(scope="session")
def small_card():
    """Of one multiprocessor, so that each thread has as much to do as with a large tensor on a real card."""
    return emulation.CheckedGpu(1)
