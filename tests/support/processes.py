import os
import subprocess
import sys
import textwrap
from pathlib import Path

TESTS = Path(__file__).parent.parent


def python_command(program, *, arguments=(), path=(), **environment):
    """Return Popen's arguments for a new interpreter that can import `support`.

    `program` is the Path of a file, or a line or two of source text.
    """
    script = [str(program)] if isinstance(program, Path) else ["-c", textwrap.dedent(program)]
    search_path = os.pathsep.join(map(str, [*path, TESTS]))
    return {
        "args": [sys.executable, *script, *map(str, arguments)],
        "env": {**os.environ, "PYTHONPATH": search_path, **environment},
        "cwd": TESTS,
    }


def run_python(program, *, check=True, timeout=300, **options):
    result = subprocess.run(**python_command(program, **options), capture_output=True, text=True, timeout=timeout)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result
