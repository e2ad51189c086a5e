"""A GPU, through the CUDA driver: loading kernels into its primary context, and launching them."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import struct
import threading
from collections.abc import Iterator
from typing import Any

from cuda.bindings import driver

from .catalogue import entry_name
from .compiler import compile_kernel
from .launch import CudaError, Geometry, Kernel, Launch

_SUCCESS = driver.CUresult.CUDA_SUCCESS
_MOST_PARAMETER_BYTES = 1024


def _checked(result: tuple[Any, ...], action: str) -> Any:
    status, *values = result
    if status != _SUCCESS:
        raise CudaError(f"could not {action}: {status.name}")
    return values[0] if values else None


class _Parameters(threading.local):
    """Each thread has its own, since a launch lets other threads run while the driver copies from it."""

    def __init__(self) -> None:
        buffer = (ctypes.c_uint64 * (_MOST_PARAMETER_BYTES // 8))()
        buffer[0] = ctypes.addressof(buffer) + 16  # the list of one parameter, and then that parameter
        self.buffer_and_address = buffer, ctypes.addressof(buffer)


_parameters = _Parameters()


class DriverGpu:
    def __init__(self, index: int) -> None:
        _checked(driver.cuInit(0), "start the CUDA driver")
        device = _checked(driver.cuDeviceGet(index), f"find GPU {index}")

        def attribute(name: str) -> int:
            which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(_checked(driver.cuDeviceGetAttribute(which, device), "describe the GPU"))

        self.multiprocessors = attribute("MULTIPROCESSOR_COUNT")
        self.architecture = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
        # The primary context is the one that Paddle, torch and CuPy use too.
        self._context = _checked(driver.cuDevicePrimaryCtxRetain(device), f"open GPU {index}")
        self._functions: dict[str, Any] = {}
        self._loading = threading.Lock()

    def prepare(self, kernel: Kernel, dtype: str, geometry: Geometry, tensors: int, constants: bytes) -> Launch:
        function, (blocks, x, y), context = self._function(kernel, dtype), geometry, int(self._context)
        pack = struct.Struct(f"{tensors}Q{len(constants)}s").pack_into
        current_context, launch_kernel = driver.cuCtxGetCurrent, driver.cuLaunchKernel

        def launch(stream: int, *addresses: int) -> None:
            buffer, parameters = _parameters.buffer_and_address
            pack(buffer, 16, *addresses, constants)
            if int(current_context()[1] or 0) == context:
                result = launch_kernel(function, blocks, 1, 1, x, y, 1, 0, stream, parameters, 0)
            else:
                with self._current():
                    result = launch_kernel(function, blocks, 1, 1, x, y, 1, 0, stream, parameters, 0)
            if result[0] != _SUCCESS:
                _checked(result, f"launch {kernel.function}")

        return launch

    def _function(self, kernel: Kernel, dtype: str) -> Any:
        name = entry_name(kernel, dtype)
        with self._loading:
            if name not in self._functions:
                image = compile_kernel(kernel, dtype, self.architecture).image
                with self._current(), _outside_any_capture():
                    module = _checked(driver.cuModuleLoadData(image), f"load {name}")
                    self._functions[name] = _checked(driver.cuModuleGetFunction(module, name.encode()), f"find {name}")
        return self._functions[name]

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        """Switch to this GPU's context, and restore the caller's afterwards."""
        _checked(driver.cuCtxPushCurrent(self._context), "switch to the tensor's GPU")
        try:
            yield
        finally:
            _checked(driver.cuCtxPopCurrent(), "switch back from the tensor's GPU")


@contextlib.contextmanager
def _outside_any_capture() -> Iterator[None]:
    """Loading a module is no part of a graph, and must not invalidate one that this thread is capturing."""
    exchange = driver.cuThreadExchangeStreamCaptureMode
    previous = _checked(exchange(driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED), "relax the capture")
    try:
        yield
    finally:
        _checked(exchange(previous), "restore the capture's mode")


@functools.cache
def open_gpu(index: int) -> DriverGpu:
    return DriverGpu(index)


def driver_version() -> tuple[int, int]:
    _checked(driver.cuInit(0), "start the CUDA driver")
    major, rest = divmod(_checked(driver.cuDriverGetVersion(), "read the driver's version"), 1000)
    return major, rest // 10
