"""Stand-ins for the vendors' plug-ins, built from vendor_device/. Several can be loaded side by side."""

import collections
import ctypes
import os
import shutil
from pathlib import Path

import paddle

import normdispatch as nd
from support.builds import COMPILER, compile_once, digest
from support.devices import DEVICE_BUILDS, PADDLE, SOURCES, build_device
from support.own_process import own_process

VENDOR_SOURCES = Path(__file__).parent / "vendor_device"
PACKAGES = VENDOR_SOURCES / "packages"  # for the Python path
VENDORS = ("npu", "mlu", "gcu", "sdaa", "intel_hpu", "metax_gpu", "iluvatar_gpu")
FUSED_RMS_NORM = "fused_rms_norm_quant" if hasattr(paddle._C_ops, "fused_rms_norm_quant") else "rms_norm"


def _build_library():
    command = [COMPILER, "-std=c++17", "-O1", "-shared", "-fPIC", f"-I{PADDLE}/include"]
    command += ["-DPADDLE_WITH_CUSTOM_DEVICE", f'-DFUSED_RMS_NORM="{FUSED_RMS_NORM}"']
    header = (PADDLE / "include/paddle/phi/kernels/group_norm_kernel.h").read_text()
    command.append(f"-DGROUP_NORM_EPSILON={'double' if 'double epsilon' in header else 'float'}")
    command += [str(VENDOR_SOURCES / "plugin.cpp"), f"-L{PADDLE}/base", "-l:libpaddle.so", "-ldl"]
    shared = [SOURCES / name for name in ("identity.h", "memory.h", "runtime.cpp")]
    version = digest([*command, paddle.__version__], [*shared, *VENDOR_SOURCES.glob("*.*")])
    return compile_once(DEVICE_BUILDS / f"vendor-{version}.so", command)


def install_stand_ins(folder, vendors=VENDORS, bare=()):
    """The environment that loads them from `folder`. A `bare` device has no kernel and no custom op."""
    libraries = dict.fromkeys(vendors, _build_library())
    libraries |= dict.fromkeys(bare, build_device())
    for name, library in libraries.items():
        shutil.copy(library, folder / f"{name}.so")
    return {"CUSTOM_DEVICE_ROOT": str(folder), "TEST_DEVICE_FAULTS": "", "TEST_DEVICE_OPAQUE": "1"}


SIDE_BY_SIDE = own_process(lambda folder: {"path": [PACKAGES], **install_stand_ins(folder)})


def launches(vendor):
    """How often each fused kernel of a stand-in has run in this process, by the stand-in's own count."""
    counts = ctypes.CDLL(os.path.join(os.environ["CUSTOM_DEVICE_ROOT"], f"{vendor}.so")).launched_kernels
    counts.restype = ctypes.c_char_p
    return collections.Counter(counts().decode().split())


def refusals(function, *arguments, backend="vendor", **keywords):
    candidates = nd.explain(function, *arguments, **keywords).candidates
    return " | ".join(reason or "chosen" for name, reason in candidates if name == backend)
