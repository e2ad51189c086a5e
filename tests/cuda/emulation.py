"""The controls of the stand-in driver, for a process that has it in LD_LIBRARY_PATH."""

import contextlib
import ctypes
import functools
import weakref
from pathlib import Path

import numpy as np
from shim_build import PLANTED, shim_environment

from normdispatch_cuda import driver
from normdispatch_cuda.catalogue import entry_name
from normdispatch_cuda.compiler import Compiled
from normdispatch_cuda.launch import Geometry, bind
from support.own_process import own_process

ASCENDING, DESCENDING, SCRAMBLED = range(3)

HERE = Path(__file__).parent


def _with_the_stand_in(folder):
    return {"path": [HERE], **shim_environment()}


WITH_PADDLE = own_process(_with_the_stand_in)
# The conftest above this folder and the filter of warnings would both import Paddle.
WITHOUT_PADDLE = own_process(_with_the_stand_in, "--confcutdir", HERE / "emulated", "-o", "filterwarnings=")


# These are loaded at their first use, since a process without the stand-in collects the tests.
@functools.cache
def _shim():
    library = ctypes.CDLL("libcuda.so.1")
    library.shim_take_events.restype = ctypes.c_char_p
    return library


@functools.cache
def _sanitizer():
    """Its allocator comes before libc's among this library's dependencies."""
    _shim()  # If it were loaded as a dependency, the driver would free the process's memory with that allocator.
    return ctypes.CDLL("libkernels.so")


class Buffer:
    """Of the exact size, from the allocator that the sanitizer watches."""

    def __init__(self, data):
        pointer = ctypes.c_void_p()
        alignment, size = ctypes.c_size_t(256), ctypes.c_size_t(len(data))
        assert _sanitizer().posix_memalign(ctypes.byref(pointer), alignment, size) == 0
        self.address, self.size = pointer.value, len(data)
        ctypes.memmove(pointer, data, len(data))
        weakref.finalize(self, _sanitizer().free, pointer)


class HostMemory:
    def upload(self, array):
        return Buffer(array.tobytes())

    def empty(self, nbytes):
        return Buffer(b"\xff" * nbytes)

    def download(self, buffer):
        return ctypes.string_at(buffer.address, buffer.size)


class CheckedGpu(driver.DriverGpu):
    def prepare(self, kernel, dtype, geometry, tensors, constants):
        packed = 8 * tensors + len(constants)
        wanted = _shim().shim_parameter_bytes(entry_name(kernel, dtype).encode())
        assert packed == wanted, f"{kernel.parameters} has {wanted} bytes, and the launcher packed {packed}"
        return super().prepare(kernel, dtype, geometry, tensors, constants)


def name_only(kernel, dtype, architecture):
    """Stands for compile_kernel: the stand-in runs its own build of the kernel that an image names."""
    return Compiled(f".entry {entry_name(kernel, dtype)}\0".encode(), "")


def take_events():
    """Since the last call, such as ("launch", kernel, card, stream)."""
    return [tuple(line.split()) for line in _shim().shim_take_events().decode().splitlines()]


def take_launches():
    """(kernel, card, stream) of each. Nothing else may have happened but loading: no wait, and no copy."""
    events = [event for event in take_events() if event[0] != "load"]
    assert {event[0] for event in events} <= {"launch"}, events
    return [(kernel, int(card), int(stream)) for _, kernel, card, stream in events]


@contextlib.contextmanager
def setting(name, *values):
    """Of a variable that driver.cpp exports."""
    variable = (ctypes.c_int * len(values)).in_dll(_shim(), f"shim_{name}")
    before, variable[:] = variable[:], values
    try:
        yield
    finally:
        variable[:] = before


def schedule(order=ASCENDING, last_blocks=0):
    return setting("schedule", order, last_blocks)


def run_planted(name, threads=64):
    """One block of a kernel in planted.cu, over a zero for each thread."""
    memory = HostMemory()
    values = memory.upload(np.zeros(threads, np.float32))
    bind(CheckedGpu(0), PLANTED[name], "float32", Geometry(1, threads, 1), ["float32"], [])(0, values.address)
    return np.frombuffer(memory.download(values), np.float32)
