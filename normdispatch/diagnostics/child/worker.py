"""The child's side of `workers`."""

from __future__ import annotations

import gc
import os
import pickle
import pkgutil
import warnings

from normdispatch.diagnostics import channel
from normdispatch.errors import describe_exception
from normdispatch.testing.findings import RAISES

_must_exit = False


def note(value: object) -> None:
    """Tell the parent what comes next, in case this process does not survive it. Outside a child it does nothing."""
    channel.send("note", value)


def retire_after_this_job() -> None:
    """This is for a job that may have left the device unusable, as an illegal access does on a GPU."""
    global _must_exit
    _must_exit = True


def serve() -> None:
    """The parent ends this process, since a device's teardown can be slow, or hang."""
    channel.connect()
    jobs = os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    warnings.simplefilter("ignore")
    try:
        _start(*pickle.load(jobs))
    except Exception as error:
        channel.send(RAISES, describe_exception(error))
        return
    channel.send("ready")
    while True:
        function, arguments = pickle.load(jobs)
        try:
            result = pkgutil.resolve_name(function)(*arguments)
            channel.send("last result" if _must_exit else "result", result)
        except Exception as error:
            channel.send(RAISES, describe_exception(error))


def _start(imports: list[str], fatal_plugins: dict[str, str]) -> None:
    note("importing Paddle")
    gc.disable()  # Paddle's import makes many objects and little garbage, so collecting only slows it.
    import normdispatch
    from normdispatch.dispatch.registry import inventory, load_plugin

    normdispatch.reset_stats()  # The first use of a public name imports Paddle and every op.
    gc.freeze()
    gc.enable()

    def announce(name: str) -> None:
        if name in fatal_plugins:
            raise ImportError(f"loading it is fatal: the process {fatal_plugins[name]}. Uninstall it")
        channel.send("plugin", name)

    inventory(announce)
    note("finishing its start")
    for name in imports:
        note(f"importing {name}")
        load_plugin(name)
