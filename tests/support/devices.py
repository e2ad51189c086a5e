"""Real plug-in devices, built from device/ against the installed Paddle. Each runs in a child process."""

import contextlib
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
SOUND_KERNELS = ",".join(
    f"{name}:never=none"
    for name in """matmul bmm add multiply divide subtract rsqrt rsqrt_grad softmax relu tanh tanh_grad exp sqrt sigmoid
    gelu sgd layer_norm layer_norm_grad contiguous strided_copy fill""".split()  # noqa: SIM905
)


def build_device():
    """The one library behind every device. It takes the name of its file; device/identity.h has the rest."""
    command = [COMPILER, "-std=c++17", "-O1", "-shared", "-fPIC", f"-I{PADDLE}/include", "-DPADDLE_WITH_CUSTOM_DEVICE"]
    command += [*map(str, sorted(SOURCES.glob("*.cpp"))), f"-L{PADDLE}/base", "-l:libpaddle.so", "-ldl"]
    version = digest([*command, paddle.__version__], SOURCES.iterdir())
    return compile_once(DEVICE_BUILDS / f"test-{version}" / "device.so", command)


def device_environment(name="custom_cpu", faults="", opaque=False):
    """The device has just the kernels that `faults` names; device/faults.h has the syntax."""
    library = build_device()
    folder = library.parent / name
    folder.mkdir(exist_ok=True)
    with contextlib.suppress(FileExistsError):
        (folder / f"{name}.so").symlink_to(Path("..", library.name))
    return {"CUSTOM_DEVICE_ROOT": str(folder), "TEST_DEVICE_FAULTS": faults, "TEST_DEVICE_OPAQUE": str(int(opaque))}


def run_on_device(program, name="custom_cpu", faults="", opaque=False, check=True, *, arguments=(), **environment):
    """Run a program, as `run_python` does, with the device as the default one."""
    device = device_environment(name, faults, opaque)
    return run_python(program, arguments=arguments, check=check, **device, **environment)
