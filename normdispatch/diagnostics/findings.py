"""What the report and the doctor find, as plain data. The field names are those of their JSON."""

from __future__ import annotations

from dataclasses import dataclass, field

from normdispatch.testing.findings import OK, Loss
from normdispatch.testing.machine import Machine

UNTESTED, NATIVE, CPU_FALLBACK, UNALLOCATED, MISSING = "untested", "native", "cpu fallback", "unallocated", "missing"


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


@dataclass(frozen=True)
class ReportFindings:
    machine: Machine
    devices: tuple[DeviceReport, ...]
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Fault:
    kernel: str | None  # It is as the black list spells it, or None if no kernel can be named.
    status: str  # WRONG, UNALLOCATED, RAISES, CRASH or HANG
    layer: str | None  # It is None outside any layer.
    phase: str  # "forward", "backward" or "optimizer"
    detail: str


@dataclass(frozen=True)
class DoctorFindings:
    device: str
    runs: int
    faults: tuple[Fault, ...]
    advice: Advice | None  # None if nothing is faulty
    notes: tuple[str, ...] = ()  # These say what was not compared.
    is_complete: bool = True  # It is False if the doctor was interrupted.
