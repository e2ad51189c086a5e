"""Starting a function of ours in a new Python."""

from __future__ import annotations

import os
import sys


def python_calling(target: str, *arguments: str, isolated: bool = True) -> list[str]:
    """Return a command that calls "module:function" with this process's module path.

    An `isolated` Python ignores the PYTHON variables, and hands them on as they are.
    """
    module, _, function = target.partition(":")
    path = [os.path.abspath(entry) for entry in sys.path]
    program = f"import sys; sys.path[:] = {path!a}; from {module} import {function}; {function}(*sys.argv[1:])"
    return [sys.executable, *["-I"] * isolated, "-c", program, *arguments]
