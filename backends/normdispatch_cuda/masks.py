"""Launching mask_add and masked_softmax."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from . import catalogue
from .geometry import chunks_in, over_rows
from .launch import CudaError, Gpu, Kernel, Launch, bind, item_bytes
from .sums import SumPlan, aligned

MOST_AXES = 6  # as in masked_row.cuh
_LOWEST = {"float32": -(2 - 2.0**-23) * 2.0**127, "float16": -65504.0, "bfloat16": -(2 - 2.0**-7) * 2.0**127}


class Mask(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class Masked:
    is_softmax: bool
    shape: tuple[int, ...]
    dtype: str
    mask: Mask | None = None  # of the scores' rank
    padding: Mask | None = None  # [batch or 1, keys]
    causal: bool = False
    scale: float = 1.0


def plan_forward(gpu: Gpu, call: Masked) -> Launch:
    """The result is called as launch(stream, scores, mask, padding, 0, y, 0)."""
    return _bind(gpu, catalogue.SOFTMAX_FORWARD if call.is_softmax else catalogue.MASK_ADD_FORWARD, call, None)


class BackwardPlan:
    def __init__(self, gpu: Gpu, call: Masked, wants_mask: bool) -> None:
        self._sum, self._unsummed_bytes = None, 0
        unscaled = call.mask.dtype if wants_mask and call.mask else None
        if wants_mask and call.mask and call.mask.shape != call.shape:
            self._sum = SumPlan(gpu, call.shape, "float32", *call.mask)
            self._unsummed_bytes, unscaled = aligned(4 * math.prod(call.shape)), "float32"
        self.workspace_bytes = self._unsummed_bytes + (self._sum.workspace_bytes if self._sum else 0)
        kernel = catalogue.SOFTMAX_BACKWARD if call.is_softmax else catalogue.MASK_ADD_BACKWARD
        self._rows = _bind(gpu, kernel, call, unscaled)

    def run(
        self, stream: int, grad: int, mask: int, padding: int, y: int, dscores: int, dmask: int, workspace: int
    ) -> None:
        """The softmax reads `y` and no mask. mask_add reads the masks and no `y`."""
        self._rows(stream, grad, mask, padding, y, dscores, workspace if self._sum else dmask)
        if self._sum:
            self._sum.run(stream, workspace, dmask, workspace + self._unsummed_bytes)


def _bind(gpu: Gpu, kernel: Kernel, call: Masked, unscaled: str | None) -> Launch:
    *leading, keys = call.shape
    rows, mask, padding = math.prod(leading), call.mask, call.padding
    if padding is not None:
        padding = padding._replace(shape=(padding.shape[0], *[1] * (len(leading) - 1), keys))
    dtypes = call.dtype, mask.dtype if mask else None, None, call.dtype, call.dtype, unscaled
    fields = [rows, leading[-1], keys, int(call.causal), float(call.scale), _LOWEST[call.dtype]]
    fields += _layout(leading, mask, is_added=mask is not None and "float" in mask.dtype)
    fields += _layout(leading, padding, is_added=False)
    return bind(gpu, kernel, call.dtype, over_rows(rows, chunks_in(keys, call.dtype)), dtypes, fields)


def merged_axes(leading: Sequence[int], shape: Sequence[int]) -> list[tuple[int, int]]:
    """Return (extent, the mask's stride) from the innermost axis out, merging axes that can be walked as one."""
    axes: list[tuple[int, int]] = []
    stride = shape[-1]
    for extent, size in zip(reversed(leading), reversed(shape[:-1]), strict=True):
        step = stride if size > 1 else 0
        if extent > 1 and axes and (step == 0) == (axes[-1][1] == 0):
            axes[-1] = axes[-1][0] * extent, axes[-1][1]
        elif extent > 1:
            axes.append((extent, step))
        stride *= size
    return axes


def _layout(leading: Sequence[int], mask: Mask | None, is_added: bool) -> list[int]:
    if mask is None:
        return [0] * (4 + 2 * MOST_AXES)
    axes, size = merged_axes(leading, mask.shape), item_bytes(mask.dtype)
    if len(axes) > MOST_AXES:
        raise CudaError(f"a mask may change between broadcasting and not at most {MOST_AXES - 1} times")
    value_bits = (1 << 8 * size - 1) - 1 if "float" in mask.dtype else -1
    extents, strides = ([*(axis[i] for axis in axes), *[0] * (MOST_AXES - len(axes))] for i in (0, 1))
    return [0 if is_added else size, value_bits, int(mask.shape[-1] > 1), len(axes), *extents, *strides]
