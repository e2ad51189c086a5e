"""What the limits need to know of this Paddle and this machine. All of this backend's private Paddle calls are here."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import Tensor
from paddle.base import core

Release = tuple[int, ...]

_REGISTRY_KEY = re.compile(r"\((\w+), .*, (\w+)\)")
_REGISTRY_NAMES = {"gpudnn": "gpu", "kps": "gpu"}

# The shared memory that a block may opt in to, in KiB, by compute capability. Any GPU has 48.
_SHARED_MEMORY = {(7, 0): 96, (7, 2): 96, (7, 5): 64, (8, 0): 163, (8, 6): 99, (8, 7): 163, (8, 9): 99, (9, 0): 227}
_SHARED_MEMORY |= {(10, 0): 227, (10, 3): 227, (12, 0): 99, (12, 1): 99}

_MOST_CONSTANTS = 256
_constants: dict[tuple[int, float, str, str], Tensor] = {}

run_custom_op: Callable[..., list[Tensor]] = core.eager._run_custom_op
is_capturing_graph: Callable[[], bool] = core.is_cuda_graph_capturing


@dataclass(frozen=True)
class System:
    release: Release  # A build from source has (0, 0, 0), and so gets the limits of the oldest release.
    is_rocm: bool
    has_avx512: bool
    registry: Mapping[str, frozenset[tuple[str, str]]]  # by kernel: its (device, dtype) pairs
    black_list: frozenset[str]  # kernels that the user sends to the CPU
    capability: Callable[[int], tuple[int, int]]  # It takes the id of a CUDA device.
    flag: Callable[..., object]  # It takes a name, and may take the default of a plug-in's own flag.
    variable: Callable[[str], str | None]  # It reads the environment.

    def is_set(self, name: str) -> bool:
        return self.variable(name) is not None

    def has_kernel(self, name: str, device: str, dtype: str) -> bool:
        return (device, dtype) in self.registry.get(name, ()) and name not in self.black_list

    def shared_memory_kib(self, device_id: int) -> int:
        return _SHARED_MEMORY.get(self.capability(device_id), 48)

    @staticmethod
    def of_this_process() -> System:
        lists = ",".join(os.environ.get(name, "") for name in ("CUSTOM_DEVICE_BLACK_LIST", "XPU_BLACK_LIST"))
        listed = [name.strip() for name in lists.split(",")]  # by legacy names: multiply is elementwise_mul
        return System(
            tuple(map(int, re.findall(r"\d+", paddle.__version__)[:3])),
            bool(paddle.is_compiled_with_rocm()),
            bool(core.supports_avx512f()),
            {name: frozenset(map(_pair, keys)) for name, keys in core._get_registered_phi_kernels("function").items()},
            frozenset({*listed, *map(core._get_phi_kernel_name, listed)}),
            _capability,
            _flag,
            os.environ.get,
        )


def _pair(key: str) -> tuple[str, str]:
    match = _REGISTRY_KEY.fullmatch(key)
    device, dtype = (match[1].lower(), match[2]) if match else ("", "")
    return _REGISTRY_NAMES.get(device, device), dtype


@functools.cache
def _capability(device_id: int) -> tuple[int, int]:
    major, minor = paddle.device.cuda.get_device_capability(device_id)
    return major, minor


def _flag(name: str, default: bool = False) -> object:
    try:
        return paddle.get_flags(name)[name]
    except ValueError:  # a plug-in's own flag, which Paddle does not know. npu reads only its first letter.
        return os.environ.get(name, str(default))[:1] in ("", "t", "T", "y", "Y", "1")


def accelerators() -> list[str]:
    built_in = {"gpu": paddle.is_compiled_with_cuda(), "xpu": paddle.is_compiled_with_xpu()}
    plug_ins = paddle.device.get_all_custom_device_type() or ()
    return [*(name for name, is_built in built_in.items() if is_built), *(name.lower() for name in plug_ins)]


def has_operator(name: str) -> bool:
    return hasattr(core.eager.ops, name)


def operator(name: str) -> Any:
    return getattr(core.eager.ops, name)


def has_custom_op(name: str) -> bool:
    try:
        core.eager._get_custom_operator_inplace_map(name)
    except RuntimeError:
        return False
    return True


def custom_op_argument_count(name: str) -> int:
    from paddle.utils.cpp_extension.extension_utils import parse_op_info

    inputs, attributes, _ = parse_op_info(name)
    return len(inputs) + len(attributes)


@functools.cache
def load_custom_op_libraries() -> tuple[str, ...]:
    """Importing Paddle loads a plug-in's device, but not the custom ops in the same library. Returns the failures."""
    from paddle.utils.cpp_extension.extension_utils import load_op_meta_info_and_register_op

    folder, failures = os.environ.get("CUSTOM_DEVICE_ROOT", ""), []
    for name in sorted(os.listdir(folder)) if os.path.isdir(folder) else ():
        if name.endswith(".so"):
            try:
                load_op_meta_info_and_register_op(os.path.abspath(os.path.join(folder, name)))
            except Exception as error:
                failures.append(f"{name} did not load: {error}")
    return tuple(failures)


def is_allocated(tensor: Tensor | None) -> bool:
    """A tensor of no elements can be allocated, though Paddle does not call it initialised."""
    return tensor is not None and bool(tensor._is_dense_tensor_hold_allocation())


def view(tensor: Tensor) -> Tensor:
    """Return a new graph node over the same memory, because paddle.reshape may return the tensor itself."""
    return core.eager.ops.reshape(tensor, tensor.shape)


def constant(length: int, value: float, dtype: str, place: Any) -> Tensor:
    """Return a shared, read-only vector. A captured graph gets its own, which it fills on each replay."""
    if is_capturing_graph():
        return filled(length, value, dtype, place)
    key = length, value, dtype, str(place)
    vector = _constants.get(key)
    if vector is None:
        if len(_constants) >= _MOST_CONSTANTS:
            _constants.clear()
        vector = _constants[key] = filled(length, value, dtype, place)
    return vector


def filled(length: int, value: float, dtype: str, place: Any) -> Tensor:
    """Fill a vector at `place`, because paddle.full would put it on the default device."""
    return core.eager.ops.full([length], value, getattr(paddle, dtype), place)
