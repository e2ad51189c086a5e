"""What is installed here: versions, devices, plugins and backends."""

from __future__ import annotations

import importlib.metadata
import os
import platform
from typing import Any

import numpy as np
import paddle

import normdispatch
from normdispatch._paddle.devices import CPU, xpu_count
from normdispatch.dispatch.contract import PROJECT
from normdispatch.dispatch.registry import inventory
from normdispatch.dispatch.settings import check_names, settings
from normdispatch.errors import printable
from normdispatch.testing.machine import Backend, DeclaredKernel, Machine, Plugin, key_of
from normdispatch.testing.suites import Catalogue, catalogue

_PADDLE_VARIABLES = (
    "CUSTOM_DEVICE_BLACK_LIST",
    "XPU_BLACK_LIST",
    "FLAGS_use_stride_kernel",
    "FLAGS_enable_api_kernel_fallback",
)


def places() -> dict[str, Any]:
    """Every device, under the name that normdispatch gives it."""
    found = {CPU: paddle.CPUPlace()}
    if paddle.is_compiled_with_cuda():
        found |= {f"gpu:{index}": paddle.CUDAPlace(index) for index in range(paddle.device.cuda.device_count())}
    found |= {f"xpu:{index}": paddle.XPUPlace(index) for index in range(xpu_count())}
    for device in paddle.device.get_available_custom_device() or ():
        name, _, index = device.partition(":")
        found[f"{printable(name).lower()}:{index or 0}"] = paddle.CustomPlace(name, int(index or 0))
    return found


def device_answers(place: Any = None) -> bool:
    """After an illegal access a GPU fails every call, and whatever ran next would get the blame."""
    try:
        return bool(paddle.to_tensor(np.ones(1, np.float32), place=place).numpy()[0] == 1)
    except Exception:
        return False


def versions() -> dict[str, str]:
    return {
        "normdispatch": normdispatch.__version__,
        "paddle": paddle.__version__,
        "numpy": np.__version__,
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        **_accelerator_versions(),
    }


def survey() -> Machine:
    check_names(settings())
    known = inventory()
    broken = dict(known.broken_plugins)
    plugins = [
        Plugin(
            name, printable(f"{entry.dist.name} {entry.dist.version}" if entry.dist else entry.value), broken.get(name)
        )
        for entry in importlib.metadata.entry_points(group=PROJECT)
        for name in [printable(entry.name).lower()]
    ]
    variables = {
        name: printable(value)
        for name, value in sorted(os.environ.items())
        if value and (name.startswith("NORMDISPATCH_") or name in _PADDLE_VARIABLES)
    }
    return Machine(versions(), variables, tuple(places()), tuple(plugins), _backends())


def _accelerator_versions() -> dict[str, str]:
    """A result from an accelerator also depends on its toolkit, or on its plug-in's release."""
    found: dict[str, str] = {}
    if paddle.is_compiled_with_cuda() and paddle.device.cuda.device_count():
        if not paddle.is_compiled_with_rocm():
            found |= {"cuda": paddle.version.cuda(), "cudnn": paddle.version.cudnn()}
        found["gpu"] = paddle.device.cuda.get_device_name(0)
    if paddle.device.get_all_custom_device_type() or xpu_count():
        installed = ((it.name or "", it.version) for it in importlib.metadata.distributions())
        found |= {name: version for name, version in sorted(installed) if name.startswith(("paddle-", "paddle_"))}
    return {printable(name): printable(version) for name, version in found.items()}


def _backends() -> tuple[Backend, ...]:
    known = inventory()
    problems = [(entry.backend, entry.reason) for entry in known.unavailable]
    problems += [(kernel.backend, f"a kernel was skipped: {cause}") for kernel, cause in known.skipped_kernels]
    backends = []
    for name in sorted({kernel.backend for kernel in known.kernels} | {name for name, _ in problems}):
        kernels = [kernel for kernel in known.kernels if kernel.backend == name]
        offers = {(device, k.op, dtype) for k in kernels for device in k.devices for dtype in k.dtypes}
        tested_on = "; ".join(dict.fromkeys(kernel.tested_on for kernel in kernels if kernel.tested_on))
        own_problems = tuple(dict.fromkeys(problem for backend, problem in problems if backend == name))
        skipped = sum(kernel.backend == name for kernel, _ in known.skipped_kernels)
        declared = tuple(DeclaredKernel(key_of(k), k.op, k.name, tuple(k.devices), tuple(k.dtypes)) for k in kernels)
        backends.append(Backend(name, tuple(sorted(offers)), tested_on, own_problems, skipped, declared))
    return tuple(backends)


def loaded_catalogue() -> Catalogue:
    inventory()  # A plugin may define ops as it loads.
    return catalogue()
