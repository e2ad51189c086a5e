"""Launching RMSNorm. A plan is made once for a signature, and then takes only addresses, 0 for an absent tensor."""

from __future__ import annotations

from dataclasses import dataclass

from .catalogue import RMS_NORM_BACKWARD, RMS_NORM_FORWARD
from .geometry import MOST_THREADS, chunks_in, over_rows
from .launch import Gpu, Launch, bind, carrier, dtype_code
from .sums import SumPlan, aligned


@dataclass(frozen=True)
class RmsNorm:
    rows: int
    width: int
    x: str  # this and the next five are dtypes
    y: str
    weight: str | None = None
    bias: str | None = None
    residual: str | None = None
    round_to: str | None = None
    epsilon: float = 1e-6
    weight_offset: float = 0.0

    forward_kernel = RMS_NORM_FORWARD
    backward_kernel = RMS_NORM_BACKWARD

    @property
    def total(self) -> str:
        return carrier(self.x, self.residual)

    @property
    def fields(self) -> tuple[int | float, ...]:
        options = float(self.epsilon), float(self.weight_offset), 1 / self.width
        return self.rows, self.width, dtype_code(self.round_to), *options


def plan_forward(gpu: Gpu, call: RmsNorm) -> Launch:
    """The result is called as launch(stream, x, residual, weight, bias, y, total)."""
    geometry = over_rows(call.rows, chunks_in(call.width, call.total))
    dtypes = call.x, call.residual, call.weight, call.bias, call.y, call.total
    return bind(gpu, call.forward_kernel, call.total, geometry, dtypes, call.fields)


class BackwardPlan:
    def __init__(self, gpu: Gpu, call: RmsNorm, wants_weight: bool, wants_bias: bool) -> None:
        dtype = carrier(call.total, call.y)
        geometry = over_rows(call.rows, chunks_in(call.width, dtype))
        # Its registers leave room for MOST_THREADS on a multiprocessor. More blocks would only make more partials.
        resident = gpu.multiprocessors * max(1, MOST_THREADS // (geometry.x * geometry.y))
        geometry = geometry._replace(blocks=min(geometry.blocks, resident))
        dtypes = call.y, call.total, call.weight, call.total, call.total, "float32"
        self._rows = bind(gpu, call.backward_kernel, dtype, geometry, dtypes, call.fields)

        self._weight_sum = self._bias_sum = None
        self._partial_bytes = aligned(4 * geometry.blocks * call.width) if wants_weight else 0
        if wants_weight:
            self._weight_sum = SumPlan(gpu, (geometry.blocks, call.width), "float32", (1, call.width), str(call.weight))
        if wants_bias:
            self._bias_sum = SumPlan(gpu, (call.rows, call.width), call.y, (1, call.width), str(call.bias))
        sums = [plan.workspace_bytes for plan in (self._weight_sum, self._bias_sum) if plan]
        self.workspace_bytes = self._partial_bytes + max(sums, default=0)

    def run(
        self,
        stream: int,
        grad: int,
        h: int,
        weight: int,
        total_grad: int,
        dx: int,
        dweight: int,
        dbias: int,
        workspace: int,
    ) -> None:
        """`h` is x, or the sum with the residual. The workspace is aligned to 16 bytes."""
        if dx or self._weight_sum:
            self._rows(stream, grad, h, weight, total_grad, dx, workspace if self._weight_sum else 0)
        if self._weight_sum:
            self._weight_sum.run(stream, workspace, dweight, workspace + self._partial_bytes)
        if self._bias_sum:
            self._bias_sum.run(stream, grad, dbias, workspace + self._partial_bytes)
