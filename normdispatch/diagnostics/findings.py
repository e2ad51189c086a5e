"""What the report and the check find, as plain data. The field names are those of their JSON."""

from __future__ import annotations

from dataclasses import dataclass, field

from normdispatch.diagnostics.children import CRASH, HANG

OK, WRONG, RAISES, UNTESTED = "ok", "wrong", "raises", "untested"
NATIVE, CPU_FALLBACK, UNALLOCATED, MISSING = "native", "cpu fallback", "unallocated", "missing"
PASSED, FAILED, NOT_RUN = "passed", "failed", "not run"
FATAL = (CRASH, HANG)
NO_KERNEL = "has no kernel for "


@dataclass(frozen=True)
class Loss:
    """Why a backend did not serve some calls."""

    backend: str
    reason: str
    kind: str  # "failed", "refused", "outranked", "no kernel", or "absent": off, or meant for another device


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
class Row:
    """What a check counted for one op and dtype."""

    device: str
    op: str
    dtype: str
    passed: int
    failed: int
    not_run: int
    refusals: dict[str, int]  # cases by reason
    forward_error: float | None
    backward_error: float | None  # None if the backend ran no backward


@dataclass(frozen=True)
class Verdict:
    """What a check found for one kernel."""

    device: str
    backend: str
    op: str
    name: str
    status: str  # PASSED, FAILED or NOT_RUN
    dtypes: tuple[str, ...]  # those of the cases that it ran
    passed: int
    failed: int
    detail: str  # why it did not run


@dataclass(frozen=True)
class Failure:
    device: str
    case: str
    phase: str
    status: str
    op: str | None  # of the kernel at fault, which for batch norm is a step
    detail: str
    reproduction: str  # lines of Python
