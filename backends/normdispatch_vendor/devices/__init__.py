"""One module for each device, with its fused ops and their limits."""

from __future__ import annotations

from .._entry import Vendor
from .._system import System
from . import gcu, gpu, iluvatar_gpu, intel_hpu, metax_gpu, mlu, npu, sdaa, xpu

VENDORS = (
    gpu.CUDA,
    gpu.ROCM,
    xpu.VENDOR,
    npu.VENDOR,
    mlu.VENDOR,
    gcu.VENDOR,
    sdaa.VENDOR,
    intel_hpu.VENDOR,
    metax_gpu.VENDOR,
    iluvatar_gpu.VENDOR,
)


def vendors_of(device: str, system: System) -> list[Vendor]:
    return [it for it in VENDORS if it.device == device and (device != "gpu" or it.is_rocm == system.is_rocm)]
