"""The doctor and `run` put this folder on PYTHONPATH, so every Python that a script starts begins here.

That may be another environment's Python, without normdispatch, or one too old to parse the rest of it.
"""

import importlib
import json
import os
import sys


def _start() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    for variable in "_NORMDISPATCH_DOCTOR", "_NORMDISPATCH_RUN":
        setup = json.loads(os.environ.get(variable, "null"))
        if setup and sys.version_info[:2] >= (3, 10):
            for name, folder in setup.pop("packages").items():
                sys.path.insert(0, folder)
                importlib.import_module(name)
                del sys.path[0]
            importlib.import_module(setup.pop("module")).follow(**setup)

    # The environment may have a module of this name too. Python passes over the error if it has none.
    del sys.modules["sitecustomize"]
    importlib.import_module("sitecustomize")


if __name__ == "sitecustomize":
    _start()
