"""The child's side of `children`. It is run as a script, so that it has the pipe before Paddle can print into it."""

from __future__ import annotations

import ctypes
import gc
import importlib
import json
import os
import signal
import sys
import warnings
from typing import Any, TextIO

_PR_SET_PDEATHSIG = 1

_pipe: TextIO | None = None
_must_exit = False


def note(value: Any) -> None:
    """Tell the parent what comes next, in case this process does not survive it. Outside a child it does nothing."""
    _send("note", value)


def retire_after_this_job() -> None:
    """This is for a job that may have left the device unusable, as an illegal access does on a GPU."""
    global _must_exit
    _must_exit = True


def bind_to_parent() -> None:
    if os.name == "posix":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Crashes are expected here, and Paddle's dumps are huge.
    if sys.platform == "linux":  # A hung kernel must not outlive a parent that was killed.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _send(kind: str, content: Any) -> None:
    if _pipe is not None:
        _pipe.write(json.dumps([kind, content]) + "\n")
        _pipe.flush()


def _start(imports: list[str], fatal_plugins: dict[str, str]) -> None:
    note("importing Paddle")
    gc.disable()  # Paddle's import makes many objects and little garbage, so collecting only slows it.
    import normdispatch._api  # noqa: F401
    from normdispatch.dispatch.registry import inventory, load_plugin

    gc.freeze()
    gc.enable()

    def announce(name: str) -> None:
        if name in fatal_plugins:
            raise ImportError(f"loading it is fatal: the process {fatal_plugins[name]}. Uninstall it")
        _send("plugin", name)

    inventory(announce)
    note("finishing its start")
    for name in imports:
        note(f"importing {name}")
        load_plugin(name)


def _serve(jobs: TextIO) -> None:
    from normdispatch.errors import describe_exception

    for line in jobs:
        target, arguments = json.loads(line)
        module, _, function = target.partition(":")
        try:
            result = getattr(importlib.import_module(module), function)(**arguments)
            _send("last result" if _must_exit else "result", result)
        except Exception as error:
            _send("error", describe_exception(error))


def _main(setup: dict[str, Any]) -> None:
    global _pipe
    jobs, _pipe = os.fdopen(os.dup(0), encoding="utf-8"), os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    bind_to_parent()
    sys.path[:] = setup["path"]
    sys.modules["normdispatch.diagnostics.worker"] = sys.modules[__name__]  # The probes must reach this pipe.
    warnings.simplefilter("ignore")
    try:
        _start(setup["imports"], setup["fatal_plugins"])
    except Exception as error:
        _send("error", f"{type(error).__name__}: {' '.join(str(error).split())}")
        return
    _send("ready", None)
    _serve(jobs)
    os._exit(0)  # A device's teardown can be slow, or hang.


if __name__ == "__main__":
    _main(json.loads(sys.argv[1]))
