"""Follows one of the script's Pythons from its start. The script imports Paddle, as it may set variables first."""

from __future__ import annotations

import atexit
import functools
import os
import random
import subprocess
import sys
from collections.abc import Callable, Mapping
from typing import Any

from normdispatch.diagnostics import channel
from normdispatch.launch import STARTUP, AfterImport
from normdispatch.sandbox.inside import Layout, assist

SETUP_VARIABLE = "_NORMDISPATCH_DOCTOR"


def follow(layout: Layout, lists: Mapping[str, str], **setup: Any) -> None:
    """`layout` is the sandbox's, and `lists` has the black list that is on trial. The rest is for `interception`."""
    channel.connect()
    _tell_of_start_and_end()
    assist(layout, lambda path: channel.send("stopped", {path: None}), lambda path: channel.send("made", {path: None}))
    _keep_variables(lists)
    random.seed(0)

    def intercept(paddle: object) -> None:
        from normdispatch.diagnostics.child.interception import start

        start(**setup)

    actions: dict[str, Callable[[Any], object]] = {"paddle": intercept, "numpy.random": lambda module: module.seed(0)}
    AfterImport(actions.get).install()


def _tell_of_start_and_end() -> None:
    """A process that has started and not finished has crashed. A forked one finishes through `os._exit`."""
    leave = os._exit

    def finish(status: int) -> None:
        if not status:
            channel.send("finished")
        leave(status)

    channel.send("started")
    os.register_at_fork(after_in_child=functools.partial(channel.send, "started"))
    atexit.register(channel.send, "finished")
    vars(os)["_exit"] = finish
    sys.addaudithook(lambda event, given: channel.send_error(given[2]) if event == "sys.excepthook" else None)


def _keep_variables(lists: Mapping[str, str]) -> None:
    """A script may set a black list of its own, or start a Python without the variables that lead it here."""
    fixed = {
        name: os.environ[name] for name in (SETUP_VARIABLE, channel.VARIABLE, "PYTHONHASHSEED") if name in os.environ
    }
    put, unset, execute, begin = os.putenv, os.unsetenv, os.execve, subprocess.Popen.__init__

    def kept(name: str, value: str) -> str:
        if name == "PYTHONPATH" and not value.startswith(STARTUP):
            return os.pathsep.join(filter(None, [STARTUP, value]))
        if name in lists:
            on_trial = lists[name].split(",")
            if own := [it for it in value.split(",") if it and it not in on_trial]:
                channel.send("own_list", dict.fromkeys(own))
            return ",".join(filter(None, [*own, *on_trial]))
        return value or fixed.get(name, "")

    def restored(variables: Mapping[Any, Any]) -> dict[str, str]:
        texts = {os.fsdecode(name): os.fsdecode(value) for name, value in variables.items()}
        return texts | {name: kept(name, texts.get(name, "")) for name in ("PYTHONPATH", *lists, *fixed)}

    @functools.wraps(begin)
    def begin_process(*arguments: Any, **keywords: Any) -> None:
        if keywords.get("env") is not None:
            keywords["env"] = restored(keywords["env"])
        begin(*arguments, **keywords)

    os.environ.update(restored(os.environ))
    vars(os)["putenv"] = lambda name, value: put(name, kept(os.fsdecode(name), os.fsdecode(value)))
    vars(os)["unsetenv"] = lambda name: put(name, it) if (it := kept(os.fsdecode(name), "")) else unset(name)
    vars(os)["execve"] = lambda path, argv, env: execute(path, argv, restored(env))
    subprocess.Popen.__init__ = begin_process  # type: ignore[method-assign]
