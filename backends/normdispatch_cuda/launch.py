"""What a plan needs of a GPU, and how a kernel's parameters are packed."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

DTYPES = ("float32", "float16", "bfloat16")  # in the order of `Dtype` in conversions.cuh
MOST_BLOCKS = 2**31 - 1

Launch = Callable[..., None]
"""It is called as launch(stream, *addresses), with 0 for an absent tensor, and waits for nothing."""


class CudaError(RuntimeError):
    pass


class Kernel(NamedTuple):
    """A function template in a source file, and the struct of its parameters."""

    source: str
    function: str
    parameters: str
    blocks_per_multiprocessor: int = 1  # A value of 2 holds the largest blocks to 64 registers a thread.
    is_per_dtype: bool = True


class Geometry(NamedTuple):
    blocks: int
    x: int
    y: int


class Gpu(Protocol):
    multiprocessors: int

    def prepare(self, kernel: Kernel, dtype: str, geometry: Geometry, tensors: int, constants: bytes) -> Launch: ...


def bind(
    gpu: Gpu,
    kernel: Kernel,
    dtype: str,
    geometry: Geometry,
    dtypes: Sequence[str | None],
    fields: Sequence[int | float],
) -> Launch:
    """`dtypes` has an entry for each of the kernel's operands, and `fields` follow them in its struct."""
    if geometry.blocks > MOST_BLOCKS:
        raise CudaError(f"{kernel.function} would need {geometry.blocks} blocks")
    values = [*map(dtype_code, dtypes), *fields]
    constants = struct.pack("".join("d" if isinstance(value, float) else "q" for value in values), *values)
    return gpu.prepare(kernel, dtype, geometry, len(dtypes), constants)


def dtype_code(dtype: str | None) -> int:
    return DTYPES.index(dtype) if dtype in DTYPES else 0


def item_bytes(dtype: str) -> int:
    return 1 if dtype == "bool" else int("".join(filter(str.isdigit, dtype))) // 8


def carrier(*dtypes: str | None) -> str:
    """Return the dtype that holds all of these exactly."""
    present = {dtype for dtype in dtypes if dtype}
    return present.pop() if len(present) == 1 else "float32"
