"""Compiling one kernel with NVRTC, which needs neither a driver nor a toolkit."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any, NamedTuple

from cuda.bindings import nvrtc

from .catalogue import entry_name, entry_source
from .launch import CudaError, Kernel
from .releases import CUDA_12

SOURCES = Path(__file__).parent / "kernels"


class Compiled(NamedTuple):
    image: bytes  # a cubin, or PTX for a GPU that is newer than NVRTC
    log: str


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise CudaError(f"NVRTC failed with {status.name}")
    return values[0] if len(values) == 1 else values


def version() -> tuple[int, int]:
    major, minor = _checked(nvrtc.nvrtcVersion())
    return major, minor


def architectures() -> list[int]:
    """Return the architectures as numbers, such as 90 for sm_90."""
    return list(_checked(nvrtc.nvrtcGetSupportedArchs()))


@functools.cache
def compile_kernel(kernel: Kernel, dtype: str, architecture: int, options: tuple[str, ...] = ()) -> Compiled:
    """Only this kernel of the file is compiled, so that a first call does not wait for the others."""
    known = [other for other in architectures() if other <= architecture]
    if not known:
        advice = f"; with a Paddle for CUDA 11 or 12, {CUDA_12.advice}" if version()[0] > CUDA_12.major else ""
        raise CudaError(f"NVRTC {version()[0]} cannot compile for sm_{architecture}{advice}")
    is_known = architecture in known
    target = f"sm_{architecture}" if is_known else f"compute_{max(known)}"
    name, text = entry_name(kernel, dtype), f'#include "{kernel.source}"\n{entry_source(kernel, dtype)}'
    headers = {path.name.encode(): path.read_bytes() for path in SOURCES.iterdir()}
    program = _checked(
        nvrtc.nvrtcCreateProgram(
            text.encode(), f"{name}.cu".encode(), len(headers), list(headers.values()), list(headers)
        )
    )
    try:
        flags = [flag.encode() for flag in (f"--gpu-architecture={target}", "--std=c++17", "-lineinfo", *options)]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        log = (
            _read(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            .decode(errors="replace")
            .strip("\0\n")
        )
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise CudaError(f"{name} did not compile for {target}: {log}")
        getters = (
            (nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN) if is_known else (nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
        )
        return Compiled(_read(program, *getters), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _read(program: Any, get_size: Any, get: Any) -> bytes:
    buffer = bytearray(_checked(get_size(program)))
    _checked(get(program, buffer))
    return bytes(buffer)
