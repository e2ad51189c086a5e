"""`normdispatch run`: start a script so that each of its Pythons calls `enable` once it has imported Paddle."""

from __future__ import annotations

import atexit
import os
import subprocess
import sys
from collections.abc import Sequence

from normdispatch.launch import AfterImport, following


def run(words: Sequence[str]) -> int:
    """This process becomes the script's, which so has its input, its signals and its exit code."""
    command, variables = [sys.executable, *words], os.environ | following("_NORMDISPATCH_RUN", __name__)
    if os.name == "nt":  # There, exec would return to the shell at once.
        return subprocess.call(command, env=variables)
    os.execve(sys.executable, command, variables)


def follow() -> None:
    """The script imports Paddle itself, since it may set variables first, or never need it."""

    def enable_if_ready(module: object) -> None:
        # If a module of ours is what imports Paddle, the others may need it, and must wait until it has run.
        if "paddle" in sys.modules and finder in sys.meta_path and not finder.running:
            sys.meta_path.remove(finder)
            _enable()

    finder = AfterImport(lambda name: enable_if_ready if name == "paddle" or name.startswith("normdispatch.") else None)
    finder.install()


def _enable() -> None:
    from normdispatch.enabling import enable
    from normdispatch.table import reporting

    enable()
    atexit.register(lambda: (text := reporting.summary()) and print(text, file=sys.stderr))
