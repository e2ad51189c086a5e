"""What the report and the doctor find, as plain data. The field names are those of their JSON."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from normdispatch.testing.findings import OK, Loss
from normdispatch.testing.machine import Machine

UNTESTED, NATIVE, CPU_FALLBACK, UNALLOCATED, MISSING = "untested", "native", "cpu fallback", "unallocated", "missing"
REFUSED = "refused"  # The kernel takes other arguments than Paddle gives, or is known to do harm.


@dataclass(frozen=True)
class Cell:
    """One op in one dtype and direction, over its cases."""

    op: str
    dtype: str
    phase: str
    status: str  # OK, WRONG, RAISES, CRASH, HANG, or UNTESTED if the forward never got this far
    backend: str | None = None  # the one that served most calls, or the one at fault
    calls: dict[str, int] = field(default_factory=dict)  # by backend
    error: float | None = None  # the largest, relative to each value's scale
    detail: str = ""
    losses: tuple[Loss, ...] = ()
    faulty_op: str | None = None  # the op, or the step, in which `backend` failed, as NORMDISPATCH_DISABLE names it

    @property
    def name(self) -> str:
        return f"{self.op} {self.dtype} {self.phase}"

    @property
    def is_faulty(self) -> bool:
        return self.status not in (OK, UNTESTED)


@dataclass(frozen=True)
class Primitive:
    """One of Paddle's own ops on the device."""

    name: str  # such as "matmul rank 4"
    status: str  # NATIVE, CPU_FALLBACK, MISSING, UNALLOCATED, WRONG, RAISES, CRASH or HANG
    detail: str = ""

    @property
    def is_faulty(self) -> bool:
        return self.status not in (NATIVE, CPU_FALLBACK)


@dataclass(frozen=True)
class Advice:
    """Variables that a child process was given, and what they cured there."""

    variables: dict[str, str]
    cured: tuple[str, ...]
    uncured: tuple[str, ...] = ()
    caveats: tuple[str, ...] = ()  # These say why a setting that avoids a fault is not advised.
    command: str | None = None  # The doctor has seen the script work under this one.


@dataclass(frozen=True)
class Timing:
    op: str
    shape: tuple[int, ...]
    dtype: str
    phase: str  # "forward" or "training"
    backend: str
    microseconds: float
    composed_microseconds: float | None  # None if composed cannot run there


@dataclass(frozen=True)
class ProductSpeed:
    """Paddle's float32 matrix product on the CPU, without and with some variables."""

    gflops: float
    variables: dict[str, str]
    gflops_with_variables: float
    is_advised: bool


@dataclass(frozen=True)
class DeviceReport:
    device: str  # such as "cpu" or "npu:0"
    cells: tuple[Cell, ...]
    primitives: tuple[Primitive, ...]
    advice: Advice | None = None  # None if nothing is faulty
    timings: tuple[Timing, ...] = ()
    untried_kernels: tuple[str, ...] = ()  # as a black list names them
    product_speed: ProductSpeed | None = None  # None if it was not measured
    variants: tuple[Primitive, ...] = ()  # These are primitives in a half type, or on 0-d or empty tensors.
    wrong_signatures: tuple[str, ...] | None = None  # None if they could not be compared
    reproducers: tuple[str, ...] = ()


@dataclass(frozen=True)
class ReportFindings:
    machine: Machine
    devices: tuple[DeviceReport, ...]
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Fault:
    kernel: str | None  # It is as the black list spells it, or None if no kernel can be named.
    status: str  # WRONG, UNALLOCATED, RAISES, CRASH, HANG, MISSING or REFUSED
    layer: str | None  # It is None outside any layer.
    phase: str  # "forward", "backward" or "optimizer"
    detail: str
    # The rest is known only of a fault that a watched run has seen.
    registered_name: str | None = None
    call: dict[str, Any] | None = None  # It has the `device`, the `dtype`, the `inputs` and the `attributes`.
    expected: str | None = None  # These two are text, since JSON has no NaN.
    actual: str | None = None
    line: str | None = None
    rank: int | None = None
    onset: str | None = None  # such as "from 1,001 elements"
    reproducer: str | None = None
    has_your_tensors: bool = False  # The reproducer needs a file of the script's own values.


class Sighting(NamedTuple):
    """A fault in a watched run. `inputs` has the bytes of the call's tensors, if they were asked for."""

    fault: Fault
    inputs: Sequence[bytes] = ()


@dataclass(frozen=True)
class HostKernel:
    """A kernel that ran on the CPU in the device's place."""

    kernel: str
    calls: int
    seconds: float
    bytes_copied: int


@dataclass(frozen=True)
class DoctorFindings:
    device: str
    runs: int
    faults: tuple[Fault, ...]
    advice: Advice | None  # None if nothing is faulty
    notes: tuple[str, ...] = ()  # These say what was not compared.
    is_complete: bool = True  # It is False if the doctor was interrupted.
    on_cpu: tuple[HostKernel, ...] = ()  # The slowest comes first.
    versions: dict[str, str] = field(default_factory=dict)
