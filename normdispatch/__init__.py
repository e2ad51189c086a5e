"""Norms, attention and your own ops for PaddlePaddle on any device, by the fastest kernel that works there."""

import importlib
import sys
from typing import TYPE_CHECKING

__version__ = "0.3.0"

if TYPE_CHECKING:
    from normdispatch._api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        """Paddle is imported with the first public name, so that the command line can leave it to child processes."""
        if name == "__all__" or not name.startswith("_"):
            api = importlib.import_module("normdispatch._api")
            if hasattr(api, "__all__"):  # It is missing while `_api` is still being imported.
                globals().update({public: getattr(api, public) for public in api.__all__}, __all__=api.__all__)
                globals().pop("__getattr__", None)  # Python looks names up faster in a module without it.
        if name not in globals():
            raise AttributeError(f"module 'normdispatch' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*sys.modules[__name__].__all__, *globals()})

    if "paddle" in sys.modules:
        __getattr__("__all__")
