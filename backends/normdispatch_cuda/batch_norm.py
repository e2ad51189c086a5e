"""Launching batch norm's local steps, on x seen as [outer, channels, inner]."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from . import catalogue
from .geometry import KEPT, USUAL_THREADS, WARP, ceiling, chunks_in, over_rows, power_of_two, rows_per_part
from .launch import Geometry, Gpu, Launch, bind

# A thread adds in float32, and such sums drift with their length.
_MOST_CHUNKS_PER_THREAD = 32
_MOST_ROWS_PER_THREAD = 64


@dataclass(frozen=True)
class BatchNorm:
    outer: int
    channels: int
    inner: int
    dtype: str
    epsilon: float = 1e-5
    count: int = 1  # the values per channel on all ranks
    vectors: Mapping[str, str] = field(default_factory=dict)  # the dtypes, by name, of any that are not float32

    def dtypes(self, *vectors: str) -> list[str]:
        return [self.dtype, self.dtype, *(self.vectors.get(name, "float32") for name in vectors)]


class SumsPlan:
    def __init__(self, gpu: Gpu, call: BatchNorm) -> None:
        geometry, parts, per_part = (_over_columns if call.inner == 1 else _over_planes)(gpu, call)
        kernel = catalogue.SUM_COLUMNS if call.inner == 1 else catalogue.SUM_PLANES
        dtypes = [*call.dtypes("mean", "variance"), None, "float32", "float32"]
        fields = call.outer, call.channels, call.inner, parts, per_part, float(call.epsilon)
        self._partials = bind(gpu, kernel, call.dtype, geometry, dtypes, fields)
        finish = over_rows(call.channels, parts)
        self._finish = bind(gpu, catalogue.FINISH_CHANNEL_SUMS, "float32", finish, dtypes, fields)
        self.workspace_bytes = 16 * call.channels * parts

    def run(
        self, stream: int, x: int, grad: int, mean: int, variance: int, first: int, second: int, workspace: int
    ) -> None:
        """Without `grad`, `mean` and `variance`, it writes the mean and the variance. With them, dweight and dbias."""
        self._partials(stream, x, grad, mean, variance, workspace, first, second)
        self._finish(stream, x, grad, mean, variance, workspace, first, second)


def plan_map(gpu: Gpu, call: BatchNorm, is_backward: bool) -> Launch:
    """The result is called as launch(stream, x, grad, mean, variance, weight, bias, dweight, dbias, result)."""
    width = call.channels * call.inner
    x, y, tiles = _tiles(chunks_in(width, call.dtype), ceiling(call.outer, KEPT))
    per_part = rows_per_part(call.outer, y, tiles, gpu.multiprocessors, _MOST_ROWS_PER_THREAD)
    geometry = Geometry(tiles * ceiling(call.outer, per_part), x, y)
    dtypes = [*call.dtypes("mean", "variance", "weight", "bias", "dweight", "dbias"), call.dtype]
    fields = call.outer, width, call.inner, tiles, per_part, float(call.epsilon), 1 / call.count
    return bind(
        gpu, catalogue.INPUT_GRADIENT if is_backward else catalogue.NORMALISE, call.dtype, geometry, dtypes, fields
    )


def _tiles(chunks: int, rows: int) -> tuple[int, int, int]:
    x = min(power_of_two(chunks), max(WARP, USUAL_THREADS // power_of_two(rows)))
    return x, USUAL_THREADS // x, ceiling(chunks, x)


def _over_columns(gpu: Gpu, call: BatchNorm) -> tuple[Geometry, int, int]:
    x, y, tiles = _tiles(chunks_in(call.channels, call.dtype), call.outer)
    per_part = rows_per_part(call.outer, y, tiles, gpu.multiprocessors, _MOST_ROWS_PER_THREAD)
    parts = ceiling(call.outer, per_part)
    return Geometry(tiles * parts, x, y), parts, per_part


def _over_planes(gpu: Gpu, call: BatchNorm) -> tuple[Geometry, int, int]:
    chunks = call.outer * chunks_in(call.inner, call.dtype)
    x = min(power_of_two(ceiling(chunks, KEPT)), USUAL_THREADS)
    y = USUAL_THREADS // x
    per_part = rows_per_part(chunks, x, ceiling(call.channels, y), gpu.multiprocessors, _MOST_CHUNKS_PER_THREAD)
    parts = ceiling(chunks, per_part)
    return Geometry(ceiling(call.channels * parts, y), x, y), parts, per_part
