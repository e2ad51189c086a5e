"""The native library, and one of its ops bound to a signature of call."""

from __future__ import annotations

import ctypes
import functools
import re
import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from paddle import Tensor

import normdispatch as nd
from normdispatch import kit

from .devices import must_wait
from .options import settings

DTYPES = ("float32", "float16", "bfloat16")  # as Dtype in tensor.hpp
Function = Callable[..., Any]
Ops = dict[str, tuple[Function, Function | None, list[str]]]  # forward, backward and features


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(Path(__file__).with_name("libkernels.so")))
    library.nd_last_error.restype = ctypes.c_char_p
    return library


@functools.cache
def load_failure() -> str | None:
    """Loading it starts SYCL, so this is asked only for a device that would be served."""
    try:
        _library()
    except OSError as error:
        return f"its kernels did not load: {error}. Put the SYCL compiler's lib folder in LD_LIBRARY_PATH"
    maps = Path("/proc/self/maps")
    runtimes = sorted(set(re.findall(r"\S*/libsycl\.so[.\d]*", maps.read_text() if maps.exists() else "")))
    if len(runtimes) > 1:  # a queue of one cannot be handed to the other
        return f"the process has two SYCL runtimes, {' and '.join(runtimes)}; rebuild with the device's own compiler"
    return None


def _function(name: str, arguments: int) -> Function:
    function = getattr(_library(), f"nd_{name}")
    function.argtypes, function.restype = [ctypes.c_void_p] * arguments, ctypes.c_int64

    def checked(*values: Any) -> int:
        result: int = function(*values)
        if result < 0:
            raise RuntimeError(f"{name}: {_library().nd_last_error().decode(errors='replace')}")
        return result

    return checked


_limits: dict[tuple[str, int], tuple[int, ...]] = {}


def _limits_of(call: nd.Call, queue: int) -> bytes:
    key = call.device, call.device_id
    if key not in _limits:
        limits, tensor = (ctypes.c_int64 * 5)(), kit.allocator(call, nd.TensorSpec((1,), "float32"))()
        _function("describe", 3)(queue, *kit.addresses(tensor), limits)
        _limits[key] = tuple(limits[:4])
    *sizes, is_cpu = _limits[key]
    return struct.pack("5q", *sizes, is_cpu and not settings().gpu_geometry, must_wait(call.device))


def dtype_code(dtype: str | None) -> int:
    return DTYPES.index(dtype) if dtype in DTYPES else 0


def bind(
    call: nd.Call,
    name: str,
    fields: Sequence[int | float],
    inputs: Sequence[nd.TensorSpec | None],
    results: Sequence[nd.TensorSpec | None],
) -> Callable[..., list[Tensor | None]]:
    """Return a function from inputs to new results. `fields` fill the op's struct: integers, then floats."""
    run, queue = _function(name, 5), kit.stream_reader(call)
    specs = [*inputs, *results]
    dtypes = struct.pack(f"{len(specs)}q", *(dtype_code(spec.dtype if spec else None) for spec in specs))
    described = struct.pack("".join("f" if isinstance(field, float) else "q" for field in fields), *fields)
    constants, pack = (_limits_of(call, queue()), described, dtypes), struct.Struct(f"{len(specs) + 1}Q").pack
    workspace_bytes = run(None, *constants, pack(*[0] * (len(specs) + 1)))
    workspace = nd.TensorSpec((workspace_bytes // 4,), "float32") if workspace_bytes else None
    allocators = [kit.allocator(call, spec) for spec in (*results, workspace)]

    def launch(*tensors: Tensor | None) -> list[Tensor | None]:
        new = [allocate() for allocate in allocators]
        run(queue(), *constants, pack(*kit.addresses(*tensors, *new)))
        return new[:-1]

    return launch
