"""Runs the user's script as `python` would. The script imports Paddle itself, since it may set variables first."""

from __future__ import annotations

import importlib.abc
import importlib.util
import json
import os
import random
import runpy
import sys
import threading
import traceback
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from multiprocessing.connection import Connection
from types import ModuleType
from typing import Any, NoReturn

_BLACK_LISTS = b"CUSTOM_DEVICE_BLACK_LIST", b"XPU_BLACK_LIST"


class Parent:
    """The pipe to the doctor. Processes that the script forks keep out of it."""

    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._pipe, self._pid, self._lock = Connection(descriptor, readable=False), os.getpid(), threading.RLock()
        self.before_ending: Callable[[], None] = lambda: None

    @property
    def is_listening(self) -> bool:
        return os.getpid() == self._pid

    def send(self, field: str, value: Any) -> None:
        if self.is_listening:
            with self._lock:
                self._pipe.send((field, value))

    def end(self, reason: str, error: BaseException | None = None) -> NoReturn:
        """No `finally` block or exit handler runs, since those often save a checkpoint."""
        from normdispatch.errors import describe_exception

        try:
            if error is not None:
                traceback.print_exception(error)
                self.send("error", describe_exception(error))
            self.before_ending()
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            self.send("ending", reason)
            os._exit(0)

    def ending_at(self, name: str) -> Callable[..., NoReturn]:
        """Return what replaces a function that writes. A script may call it while it handles a device's error."""

        def end(*arguments: Any, **keywords: Any) -> NoReturn:
            self.end(f"before {name}", sys.exc_info()[1])

        return end


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self, actions: dict[str, Callable[[ModuleType], object]]) -> None:
        self._actions, self._finding = actions, False

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name not in self._actions or self._finding:
            return None
        self._finding = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._finding = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), self._actions[name](module))
        return spec  # type: ignore[no-any-return]


def _keep_black_lists(parent: Parent) -> None:
    """Some scripts and libraries set a black list themselves, which would replace the one on trial."""
    put, on_trial = os.putenv, {name: os.environb.get(name) for name in _BLACK_LISTS}

    def putenv(name: Any, value: Any) -> None:
        if os.fsencode(name) in on_trial:
            ours = on_trial[os.fsencode(name)] or b""
            parent.send("own_list", os.fsdecode(os.fsencode(value).replace(ours, b"")))
            value = b",".join(filter(None, [os.fsencode(value), ours]))
        put(name, value)

    os.putenv = putenv


def _run(words: list[str]) -> None:
    if words[0] == "-m":
        sys.argv, sys.path[0] = words[1:], os.getcwd()
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = words, os.path.dirname(os.path.realpath(words[0]))
        runpy.run_path(os.path.abspath(words[0]), run_name="__main__")
    for thread in threading.enumerate():
        if not thread.daemon and thread is not threading.current_thread():
            thread.join()


def _main(setup: dict[str, Any], words: list[str]) -> None:
    # This is the doctor's own release, whichever the script's folder holds.
    sys.path[0] = os.path.abspath(os.path.join(__file__, *[os.pardir] * 4))
    from normdispatch.diagnostics.doctor import checkpoints
    from normdispatch.diagnostics.worker import bind_to_parent

    bind_to_parent()
    parent = Parent(setup.pop("pipe"))

    def start_recording(paddle: ModuleType) -> None:
        from normdispatch.diagnostics.doctor.interception import start

        start(parent, **setup)
        checkpoints.guard_paddle(paddle, parent.ending_at)

    actions: dict[str, Callable[[Any], object]] = {
        "paddle": start_recording,
        "numpy.random": lambda module: module.seed(0),
        **checkpoints.library_guards(parent.ending_at),
    }
    sys.meta_path.insert(0, _AfterImport(actions))
    for name in actions.keys() & sys.modules.keys():
        actions[name](sys.modules[name])
    _keep_black_lists(parent)
    checkpoints.guard_files(parent.ending_at)
    random.seed(0)
    try:
        _run(words)
    except BaseException as error:
        if not isinstance(error, SystemExit) or error.code:
            parent.end("", error)
    parent.end("")


if __name__ == "__main__":
    _main(json.loads(sys.argv[1]), sys.argv[2:])
