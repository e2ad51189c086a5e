"""The plugin contract: what a backend declares, and what it is told about a call."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import pluggy

from normdispatch.dtypes import FLOATS, float_dtype_name
from normdispatch.errors import printable
from normdispatch.verify.terms import BACKWARD as BACKWARD
from normdispatch.verify.terms import FORWARD as FORWARD
from normdispatch.verify.terms import TensorSpec as TensorSpec

PROJECT = "normdispatch"
CONTRACT_VERSION = 1
ANY_DEVICE = "*"

# Every op has these two backends: stock Paddle ops on the device, and the same on a copy on the CPU.
COMPOSED, HOST = "composed", "host"

# Every op has these two features: preparing a function for each signature, and handing state to backward.
PREPARE, STATE = "prepare", "state"
# A kernel with this feature gets those inputs as they are that its op allows to be strided.
STRIDED = "strided"

hookimpl = pluggy.HookimplMarker(PROJECT)

_BACKEND_NAME = re.compile(r"[a-z0-9][a-z0-9_.-]*")


@dataclass(frozen=True)
class Substitutes:
    """Native kernels that take the place of Paddle's own under `enable`. Only the `cpu` backend may yield this."""

    offer: int  # This is the address of an Offer of table/native/substitute.h.
    serves: Callable[[str], bool]  # It is given a type of device.
    max_threads: Callable[[int | None], int]  # It is given the setting `num_threads`.


@dataclass(frozen=True, eq=False)
class Call:
    """A checked call, without its data."""

    op: str
    device: str
    device_id: int
    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]
    options: Mapping[str, Any]
    features: frozenset[str]
    strided: frozenset[str] = frozenset()  # A kernel that declares "strided" gets these inputs with strides.

    @property
    def dtype(self) -> str:
        """The first float input's dtype, which a kernel's `dtypes` are matched against."""
        dtypes = [spec.dtype for spec in self.inputs.values()]
        return next((dtype for dtype in dtypes if dtype in FLOATS), dtypes[0])

    @property
    def needs_grad(self) -> bool:
        return any(spec.needs_grad for spec in self.inputs.values())


@dataclass(frozen=True)
class Refusal:
    """Why a kernel will not take a call."""

    reason: str


@dataclass(frozen=True)
class Unavailable:
    """Yielded in place of kernels by a backend that cannot run here, so that users can learn why."""

    backend: str
    reason: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "backend", _backend_name(self.backend))
        object.__setattr__(self, "reason", printable(self.reason))


@dataclass(frozen=True, eq=False)
class Kernel:
    """One backend's implementation of one op. docs/reference/contract.md gives each op's arguments and features."""

    op: str
    _: KW_ONLY
    backend: str
    devices: Collection[str]
    dtypes: Collection[Any]
    forward: Callable[..., Any]
    backward: Callable[..., Any] | None = None
    features: Collection[str] = ()
    supports: Callable[[Call], Refusal | None] | None = None
    priority: int = 100
    differentiable: bool = False
    contract: int = 1
    tested_on: str = ""
    name: str = ""

    def __post_init__(self) -> None:
        if not isinstance(self.contract, int) or not 1 <= self.contract <= CONTRACT_VERSION:
            raise ValueError(
                f"the kernel is written for contract {self.contract!r}, but this normdispatch has contract "
                f"{CONTRACT_VERSION}: upgrade normdispatch"
            )
        self._check_functions()
        if not isinstance(self.priority, int):
            raise TypeError(f"priority must be an integer, not {self.priority!r}")
        for field in ("tested_on", "name"):
            if not isinstance(text := getattr(self, field), str):
                raise TypeError(f"{field} must be text, not {text!r}")
            object.__setattr__(self, field, printable(text))
        normalised = {
            "op": _name(self.op, "op"),
            "backend": _backend_name(self.backend),
            "devices": tuple(_name(device, "devices") for device in _items(self.devices, "devices")),
            "dtypes": tuple(float_dtype_name(dtype, "dtypes") for dtype in _items(self.dtypes, "dtypes")),
            "features": frozenset(_name(feature, "features") for feature in _items(self.features, "features")),
        }
        if any(":" in device for device in normalised["devices"]):
            raise ValueError("devices takes types such as 'gpu', without an id; `supports` can look at call.device_id")
        for field, value in normalised.items():
            if not value and field != "features":
                raise ValueError(f"{field} must not be empty")
            object.__setattr__(self, field, value)

    def _check_functions(self) -> None:
        for field in ("forward", "backward", "supports"):
            function = getattr(self, field)
            if not callable(function) and (function is not None or field == "forward"):
                raise TypeError(f"{field} must be callable, not {function!r}")
        if self.differentiable and self.backward is not None:
            raise ValueError("a differentiable kernel keeps its own graph, so it takes no backward")


def family(name: str) -> str:
    """A setting that names "composed" covers "composed.bmm" too, and one for "batch_norm" covers its steps."""
    return name.partition(".")[0]


def _items(values: object, field: str) -> Iterable[object]:
    if isinstance(values, str):
        return (values,)
    if not isinstance(values, Iterable):
        raise TypeError(f"{field} must be a list, not {values!r}")
    return values


def _name(value: object, field: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{field} takes names, not {value!r}")
    return printable(value).lower()


def _backend_name(value: object) -> str:
    name = _name(value, "backend")
    if not _BACKEND_NAME.fullmatch(name):
        raise ValueError(f"backend must be made of letters, digits, '_', '.' and '-', not {value!r}")
    return name
