import dataclasses
import os

import pytest

import normdispatch as nd
import normdispatch_cpu as cpu
from normdispatch_cpu import _native
from support import processes


@pytest.fixture(autouse=True)
def cpu_backend_only():
    """With no fallback, a call that returns has run on this backend."""
    previous = cpu.settings()
    with nd.use_backends("cpu"):
        yield
    cpu.configure(**dataclasses.asdict(previous))


@pytest.fixture(autouse=True)
def fixed_caches():
    """The sizes that tests choose are then beyond the caches, or within them, on any processor."""
    previous = _native.cache_sizes()
    _native.set_cache_sizes(512 << 10, 32 << 20)
    yield
    _native.set_cache_sizes(*previous)


@pytest.fixture(params=cpu.instruction_sets())
def isa(request):
    cpu.configure(isa=request.param)
    return request.param


@pytest.fixture
def run_python(monkeypatch):
    """Runs a program without this process's NORMDISPATCH_ variables, and returns what it printed."""
    for name in [name for name in os.environ if name.startswith("NORMDISPATCH_")]:
        monkeypatch.delenv(name)
    return lambda program, **variables: processes.run_python(program, timeout=120, **variables).stdout.strip()
