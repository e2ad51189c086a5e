"""Looking up Paddle's private symbols without failing the import.

If one is missing, every call takes the composed path under Paddle's own autograd. What that path uses has a
substitute in public calls. The rest raises an error that names the symbol.
"""

from __future__ import annotations

import ctypes
import pkgutil
import re
from collections.abc import Callable
from typing import Any, TypeVar, cast

import paddle

Function = TypeVar("Function", bound=Callable[..., Any])

CORE, TENSOR, STORAGE = "paddle.base.core:", "paddle:Tensor.", "paddle.base.core:DenseTensor."
OPS = CORE + "eager.ops."

# Our compiled modules know how these releases lay out their C++ objects.
IS_KNOWN_RELEASE = bool(re.match(r"3\.[0-3]\.\d+", paddle.__version__))

# Each symbol that was asked for, as "module:attribute", and whether this release has it.
FOUND: dict[str, bool] = {}


def missing_symbols() -> list[str]:
    return [path.replace(":", ".") for path, is_found in FOUND.items() if not is_found]


def symbol(path: str, otherwise: Any = None) -> Any:
    """The object at "module:attribute", or its substitute."""

    def unavailable(*arguments: Any, **keywords: Any) -> None:
        raise RuntimeError(f"Paddle {paddle.__version__} has no {path.replace(':', '.')}")

    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        FOUND[path] = False
        return otherwise or unavailable
    FOUND[path] = True
    return found


def native_address(mangled_name: str) -> int | None:
    """The address of something that Paddle's libraries export."""
    found = getattr(ctypes.CDLL(paddle.base.libpaddle.__file__), mangled_name, None)
    return found and ctypes.cast(found, ctypes.c_void_p).value


def needs(*paths: str, otherwise: Callable[..., Any] | None = None) -> Callable[[Function], Function]:
    """Keep the decorated function if all of these symbols exist, and replace it if one does not."""
    substitutes = [(symbol(path, otherwise), path) for path in paths]

    def decorate(function: Function) -> Function:
        return cast(Function, next((it for it, path in substitutes if not FOUND[path]), function))

    return decorate
