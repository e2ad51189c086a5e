import os
import subprocess
import sys
import textwrap
from pathlib import Path

TESTS = Path(__file__).parent.parent


def python_command(source, *, path=(), **environment):
    """The arguments for Popen that run a script in a new interpreter that can import `support`."""
    search_path = os.pathsep.join(map(str, [*path, TESTS]))
    return {
        "args": [sys.executable, "-c", textwrap.dedent(source)],
        "env": {**os.environ, "PYTHONPATH": search_path, **environment},
        "cwd": TESTS,
    }


def run_python(source, *, check=True, timeout=300, **options):
    result = subprocess.run(**python_command(source, **options), capture_output=True, text=True, timeout=timeout)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result
