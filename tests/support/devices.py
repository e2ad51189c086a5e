"""Real plug-in devices, built from device/ against the installed Paddle. Each runs in a child process."""

from pathlib import Path

import paddle

from support.builds import BUILDS, COMPILER, compile_once, digest
from support.processes import run_python

SOURCES = Path(__file__).parent / "device"
PADDLE = Path(paddle.__file__).parent
DEVICE_BUILDS = BUILDS / "devices"

# What PaddleCustomDevice's custom_cpu does: the rank-4 product is never allocated, and the rank-3 one is wrong.
BROKEN_MATMUL = "matmul:rank4=unallocated,matmul:rank3=wrong"
# Three faults in ops that we do not guard, among four sound kernels.
BROKEN_ACTIVATIONS = (
    "gelu:always=off10,tanh_grad:always=negated,relu:past1000=aborts,"
    "tanh:never=none,exp:never=none,sqrt:never=none,sigmoid:never=none"
)


def build_device(name, kernels=(), opaque=False):
    """The folder to name in CUSTOM_DEVICE_ROOT."""
    command = [COMPILER, "-std=c++17", "-O1", "-shared", "-fPIC", f"-I{PADDLE}/include"]
    command += [f"-DDEVICE_NAME={name}", *["-DOPAQUE"] * opaque, str(SOURCES / "runtime.cpp")]
    if kernels:
        command += [f"-DWITH_{kernel}" for kernel in sorted(kernels)]
        command += ["-DPADDLE_WITH_CUSTOM_DEVICE", str(SOURCES / "kernels.cpp"), f"-L{PADDLE}/base", "-l:libpaddle.so"]
    folder = DEVICE_BUILDS / f"{name}-{digest([*command, paddle.__version__], SOURCES.iterdir())}"
    compile_once(folder / "device.so", command)
    return folder


def device_environment(name="custom_cpu", faults="", opaque=False):
    """The device has just the kernels that `faults` names; device/faults.h has the syntax."""
    kernels = {fault.partition(":")[0] for fault in faults.split(",") if fault}
    return {"CUSTOM_DEVICE_ROOT": str(build_device(name, kernels, opaque)), "TEST_DEVICE_FAULTS": faults}


def run_on_device(program, name="custom_cpu", faults="", opaque=False, check=True, *, arguments=(), **environment):
    """Run a program, as `run_python` does, with the device as the default one."""
    device = device_environment(name, faults, opaque)
    return run_python(program, arguments=arguments, check=check, **device, **environment)
