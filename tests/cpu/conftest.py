import dataclasses
import os
import subprocess
import sys
import textwrap

import pytest

import normdispatch as nd
import normdispatch_cpu as cpu


@pytest.fixture(autouse=True)
def cpu_backend_only():
    """With no fallback, a call that returns has run on this backend."""
    previous = cpu.settings()
    with nd.use_backends("cpu"):
        yield
    cpu.configure(**dataclasses.asdict(previous))


@pytest.fixture(params=cpu.instruction_sets())
def isa(request):
    cpu.configure(isa=request.param)
    return request.param


@pytest.fixture
def run_python():
    """Runs a script in a new interpreter, which must exit cleanly, and returns what it printed."""

    def run(script, **variables):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("NORMDISPATCH_")}
        command = [sys.executable, "-c", textwrap.dedent(script)]
        result = subprocess.run(command, env=inherited | variables, capture_output=True, text=True, timeout=120)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    return run
