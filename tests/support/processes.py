import os
import subprocess
import sys
import textwrap
from pathlib import Path

TESTS = Path(__file__).parent.parent


def run_python(source, *, path=(), check=True, timeout=120, **environment):
    """Run a script in a new interpreter that can import `support`."""
    search_path = os.pathsep.join(map(str, [*path, TESTS]))
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source)],
        env={**os.environ, "PYTHONPATH": search_path, **environment},
        cwd=TESTS,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result
