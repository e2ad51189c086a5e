"""The SYCL test device. It needs icpx, which `make test-sycl` provides."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import paddle

from support.builds import compile_once, digest
from support.devices import DEVICE_BUILDS, PADDLE

SOURCE = Path(__file__).with_name("sycl_device.cpp")


def sycl_environment(name="sycl", is_declared=True):
    compiler = Path(shutil.which(os.environ.get("SYCL_CXX", "icpx")))
    command = [compiler, "-fsycl", "-O1", "-shared", "-fPIC", f"-I{PADDLE}/include", SOURCE]
    command.append(f"-Wl,-rpath,{compiler.parent.parent / 'lib'}")
    folder = DEVICE_BUILDS / f"sycl-{digest([command, paddle.__version__], [SOURCE])}"
    compile_once(folder / "device.so", command)
    declared = {"TEST_SYCL_DECLARED": "1"} if is_declared else {}
    return {"CUSTOM_DEVICE_ROOT": str(folder), "TEST_SYCL_NAME": name, **declared}


if __name__ == "__main__":  # runs a script with the device as the default one
    sys.exit(subprocess.run([sys.executable, *sys.argv[1:]], env={**os.environ, **sycl_environment()}).returncode)
