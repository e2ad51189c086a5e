"""Starting a function of ours in a new Python, or in each Python of a user's script."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import json
import os
import sys
from collections.abc import Callable
from typing import Any

import platformdirs
import pluggy

STARTUP = os.path.join(os.path.dirname(__file__), "startup")
# The script's Pythons may be of another environment, which lacks these.
_PACKAGES = {
    "platformdirs": os.path.dirname(platformdirs.__path__[0]),
    "pluggy": os.path.dirname(pluggy.__path__[0]),
    "normdispatch": os.path.dirname(os.path.dirname(__file__)),
}


def python_calling(target: str, *arguments: str, isolated: bool = True) -> list[str]:
    """Return a command that calls "module:function" with this process's module path.

    An `isolated` Python ignores the PYTHON variables, and hands them on as they are.
    """
    module, _, function = target.partition(":")
    path = [os.path.abspath(entry) for entry in sys.path]
    program = f"import sys; sys.path[:] = {path!a}; from {module} import {function}; {function}(*sys.argv[1:])"
    return [sys.executable, *["-I"] * isolated, "-c", program, *arguments]


def following(variable: str, module: str, **options: Any) -> dict[str, str]:
    """Return the variables under which each Python begins with the module's `follow(**options)`."""
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, [STARTUP, os.environ.get("PYTHONPATH")])),
        variable: json.dumps({"packages": _PACKAGES, "module": module, **options}),
    }


class AfterImport:
    """A finder for `sys.meta_path`. `action_for` gives what to do with a module once it has run, or None."""

    def __init__(self, action_for: Callable[[str], Callable[[Any], object] | None]) -> None:
        self._action_for, self._finding = action_for, False
        self.running: list[str] = []  # These modules have actions, and are being imported.

    def install(self) -> None:
        sys.meta_path.insert(0, self)
        for name, module in list(sys.modules.items()):
            if action := self._action_for(name):
                action(module)

    def find_spec(self, name: str, path: object, target: object = None) -> importlib.machinery.ModuleSpec | None:
        if self._finding or (action := self._action_for(name)) is None:
            return None
        self._finding = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._finding = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_act(module: Any) -> None:
                self.running.append(name)
                try:
                    execute(module)
                finally:
                    self.running.remove(name)
                action(module)

            spec.loader.exec_module = execute_and_act
        return spec  # type: ignore[no-any-return]
