"""How a device's module declares its fused ops."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import normdispatch as nd

from ._limits import Limit
from ._system import System, has_custom_op, load_custom_op_libraries, run_custom_op

BACKEND = "vendor"
FLOAT32, FLOAT16, BFLOAT16, FLOAT64 = "float32", "float16", "bfloat16", "float64"
HALVES = (FLOAT16, BFLOAT16)
NARROW = (FLOAT32, *HALVES)

STAND_IN = "a stand-in device only, never on hardware"
SIGNATURES = "nothing: its rules and calls are tested on signatures only"


class MissingError(Exception):
    """The op is not installed here."""


@dataclass(frozen=True)
class Entry:
    op: str  # This is normdispatch's name for the op.
    name: str  # This is the vendor's name for it.
    load: Callable[[], Callable[..., Any]]  # gives a function with the signature of `op`'s kernels
    _: KW_ONLY
    dtypes: Sequence[str]
    has_gradient: bool = True
    backward: Callable[..., Any] | None = None  # in place of Paddle's graph; the function then returns a state too
    features: Sequence[str] = ()
    limits: Sequence[Limit] = ()
    rank: int = 2  # An RMSNorm gets x at this rank, which is one that its vendor tests.

    def refusal(self, call: nd.Call, system: System) -> nd.Refusal | None:
        limit = next((limit for limit in self.limits if limit.refuses(call, system)), None)
        return None if limit is None else nd.Refusal(f"{self.name}: {limit}")

    def kernel(self, function: Callable[..., Any], system: System, **fields: Any) -> nd.Kernel:
        return nd.Kernel(
            self.op,
            forward=function,
            backward=self.backward,
            features=[*self.features, "state"] if self.backward else self.features,
            supports=functools.partial(self.refusal, system=system),
            differentiable=self.has_gradient and self.backward is None,
            name=self.name,
            **fields,
        )


@dataclass(frozen=True)
class Vendor:
    device: str
    title: str
    entries: Sequence[Entry]  # Earlier entries are preferred.
    tested_on: str
    is_rocm: bool = False
    stock: Sequence[Entry] = ()  # These are its LayerNorm and GroupNorm, which the `paddle` backend serves.


def from_package(module: str, path: str, package: str) -> Any:
    """Import an attribute of a vendor's module by its dotted path, such as ops.fused_rms_norm."""
    try:
        found = importlib.import_module(module)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == module:
            raise MissingError(f"{module} is not installed; it comes with the vendor's {package}") from None
        raise MissingError(f"{module} failed to import: {type(error).__name__}: {error}") from None
    for attribute in path.split("."):
        if not hasattr(found, attribute):
            raise MissingError(f"{module} imports, but has no {path}; reinstall the vendor's {package}")
        found = getattr(found, attribute)
    return found


def custom_op(name: str) -> Callable[..., list[Any]]:
    failures = () if has_custom_op(name) else load_custom_op_libraries()
    if not has_custom_op(name):
        raise MissingError("; ".join(["no library in CUSTOM_DEVICE_ROOT has this custom op", *failures]))
    return lambda *arguments: run_custom_op(name, *arguments)
