"""Devices, their streams, and running a function on one. Any plug-in's name is a device; there is no list of them."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, TypeVar

import numpy as np
import paddle
from paddle import Tensor
from paddle.base import core, framework

from normdispatch._paddle.symbols import CORE, OPS, needs, symbol
from normdispatch.errors import printable

Result = TypeVar("Result")

CPU = "cpu"

# Reading a place costs more than a small kernel, and without any accelerator it can only be the CPU.
HAS_ACCELERATOR = bool(
    paddle.is_compiled_with_cuda()
    or paddle.is_compiled_with_xpu()
    or paddle.device.is_compiled_with_ipu()
    or paddle.device.get_all_custom_device_type()
)

# These builds have page-locked host memory, in which a DataLoader yields its batches.
HAS_PINNED_MEMORY = bool(paddle.is_compiled_with_cuda() or paddle.is_compiled_with_xpu())
_HAS_GPU = bool(paddle.is_compiled_with_cuda())

is_grad_enabled: Callable[[], bool] = symbol(CORE + "_has_grad", paddle.is_grad_enabled)
set_grad_enabled: Callable[[bool], object] = symbol(CORE + "_set_has_grad", paddle.set_grad_enabled)
is_capturing_graph: Callable[[], bool] = symbol(CORE + "is_cuda_graph_capturing")


@dataclass(frozen=True)
class Device:
    name: str
    index: int = 0
    place: Any = field(default=None, compare=False, repr=False)

    def __str__(self) -> str:
        return self.name if self.name == CPU else f"{self.name}:{self.index}"

    def holds(self, tensor: Tensor) -> bool:
        return is_on(tensor, self.place)

    @contextlib.contextmanager
    def isolated(self, grad: bool = False) -> Iterator[None]:
        """Within it, Paddle's ops run on this device, with AMP off and the given grad mode."""
        previous = _swap_mode(self, grad)
        try:
            yield
        finally:
            _restore_mode(*previous)


def is_pinned(place: Any) -> bool:
    return HAS_PINNED_MEMORY and "_pinned" in str(place)


def is_gpu(place: Any) -> bool:
    return _HAS_GPU and str(place).startswith("Place(gpu:")


def device_at(place: Any) -> Device:
    """Pinned memory counts as the default device's, since Paddle's ops compute on it there."""
    if is_pinned(place):
        place = _generic_place(paddle.get_device())
    if place.is_cpu_place():
        return Device(CPU, 0, place)
    if place.is_custom_place():
        return Device(printable(place.custom_device_type()).lower(), place.custom_device_id(), place)
    name, _, index = str(place).removeprefix("Place(").removesuffix(")").partition(":")
    return Device(name, int(index or 0), place)


@functools.cache
def _generic_place(device: str) -> Any:
    """Only a tensor gives out the kind of place that can be asked what it is."""
    return paddle.to_tensor([0], place=device).place


@needs(CORE + "Place._equals", otherwise=lambda tensor, place: str(tensor.place) == str(place))
def is_on(tensor: Tensor, place: Any) -> bool:
    return not HAS_ACCELERATOR or bool(tensor.place._equals(place))


def is_on_host(tensor: Tensor) -> bool:
    return not HAS_ACCELERATOR or bool(tensor.place.is_cpu_place())


@functools.cache
@needs(OPS + "empty", otherwise=paddle.CPUPlace)
def host_place() -> Any:
    """The CPU as a generic Place, which ops convert faster, and which is the only kind that some calls take."""
    return core.eager.ops.empty([1], paddle.float32, paddle.CPUPlace()).place


def place_of(device: str, index: int) -> Any:
    if device == CPU:
        return host_place()
    built_in = {"gpu": paddle.CUDAPlace, "xpu": paddle.XPUPlace}
    return built_in[device](index) if device in built_in else paddle.CustomPlace(_plug_in_name(device), index)


def _plug_in_name(device: str) -> str:
    """The name as Paddle spells it, which may be in upper case."""
    return str(next(name for name in paddle.device.get_all_custom_device_type() if name.lower() == device))


def draw_seed(place: Any) -> Tensor:
    """One int64 on `place`, from the generator of the default device, which is the one that `recompute` restores."""
    return paddle.to_tensor(np.array([_random_bits() >> 1], np.int64), place=place)


@needs(
    *(f"{CORE}default_{name}_generator" for name in ("cpu", "cuda", "xpu", "custom_device")),
    CORE + "Generator.random",
    "paddle.base.framework:_current_expected_place_",
    otherwise=lambda: int(paddle.randint(0, 2**31 - 1, [1])) << 1,
)
def _random_bits() -> int:
    """On a plug-in device without the kernel, paddle.randint would draw from the CPU's generator."""
    place = framework._current_expected_place_()
    if isinstance(place, paddle.CUDAPlace):
        return int(core.default_cuda_generator(place.get_device_id()).random())
    if isinstance(place, paddle.XPUPlace):
        return int(core.default_xpu_generator(place.get_device_id()).random())
    if isinstance(place, paddle.CustomPlace):
        return int(core.default_custom_device_generator(place).random())
    return int(core.default_cpu_generator().random())


def collective_place(backend: str, device: Device) -> Any:
    """Where a communication library wants its tensors: gloo on the CPU, and the others on this rank's card."""
    if backend.upper() == "GLOO":
        return host_place()
    if device.name != CPU:
        return device.place
    rank = paddle.distributed.ParallelEnv()
    name = {"NCCL": "gpu", "BKCL": "xpu"}.get(backend.upper()) or rank.device_type.lower()
    return place_of(name, rank.device_id)


def xpu_count() -> int:
    return int(core.get_xpu_device_count()) if paddle.is_compiled_with_xpu() else 0


def stream_reader(device: str, index: int) -> Callable[[], int]:
    """paddle.device.current_stream wraps these calls, slowly. Without them the kernel raises, and another serves."""
    if device == CPU or (device == "xpu" and not hasattr(core, "_xpu_get_current_stream")):
        raise ValueError(f"Paddle {paddle.__version__} gives out no stream for {device}")
    if device == "gpu":
        return lambda: core._get_current_stream(index).cuda_stream
    if device == "xpu":
        return lambda: core._xpu_get_current_stream(index).xpu_stream
    name = _plug_in_name(device)
    return lambda: core._get_current_custom_device_stream(name, index).raw_stream


def wait_for(place: Any) -> None:
    """A GPU's blocking copies use the legacy stream, which need not wait for Paddle's. Other devices' copies wait."""
    if is_gpu(place):
        core._get_current_stream(device_at(place).index).synchronize()


def call_isolated(device: Device | None, grad: bool, function: Callable[..., Result], /, *arguments: Any) -> Result:
    """Call a function with AMP off, in the given grad mode, and with `device` as this thread's current one.

    Paddle runs an op on the current device id, whichever id its inputs have. This is a function and not a context
    manager because that is faster, and because no Ctrl-C can then skip the restoring of the grad mode.
    """
    had_grad, previous = is_grad_enabled(), None
    try:
        if HAS_ACCELERATOR:
            previous = _swap_mode(device, grad)
        else:  # AMP is off on a machine without an accelerator, and reading its level is slow.
            set_grad_enabled(grad)
        return function(*arguments)
    finally:
        set_grad_enabled(had_grad)
        if previous:
            _restore_mode(*previous)


def current_mode() -> tuple[bool, Any]:
    """Return the grad mode and AMP's level, for `call_in_mode`."""
    return is_grad_enabled(), _amp_level() if HAS_ACCELERATOR else None


def call_in_mode(mode: tuple[bool, Any], function: Callable[[], Result]) -> Result:
    previous = current_mode()
    try:
        _restore_mode(*mode, None)
        return function()
    finally:
        _restore_mode(*previous, None)


@needs(CORE + "_get_amp_attrs", CORE + "AmpAttrs._amp_level", otherwise=lambda: None)
def _amp_level() -> Any:
    return core._get_amp_attrs()._amp_level


def _swap_mode(device: Device | None, grad: bool) -> tuple[bool, Any, Any]:
    had_grad = is_grad_enabled()
    set_grad_enabled(grad)
    return had_grad, _swap_amp_level(None), _swap_place(device.place) if device and device.name != CPU else None


def _restore_mode(grad: bool, amp_level: Any, place: Any) -> None:
    if place is not None:
        _swap_place(place)
    _swap_amp_level(amp_level)
    set_grad_enabled(grad)


@needs(CORE + "_get_amp_attrs", CORE + "AmpAttrs._amp_level", CORE + "AmpLevel", otherwise=lambda level: None)
def _swap_amp_level(level: Any) -> Any:
    """None turns AMP off."""
    amp = core._get_amp_attrs()
    previous, amp._amp_level = amp._amp_level, core.AmpLevel.O0 if level is None else level
    return previous


@needs("paddle.base.framework:_dygraph_tracer", CORE + "Tracer._expected_place", otherwise=lambda place: None)
def _swap_place(place: Any) -> Any:
    tracer = framework._dygraph_tracer()
    if tracer is None:  # A graph is being traced.
        return None
    previous, tracer._expected_place = tracer._expected_place, place
    return previous


@needs("paddle.base.core:default_cpu_generator", otherwise=lambda: None)
def host_random_state() -> object:
    return core.default_cpu_generator().get_state().__getstate__()


class _OwnPlace(threading.local):
    place: Any = None


_own = _OwnPlace()


@needs("paddle.base.framework:_current_expected_place_", otherwise=lambda place: contextlib.nullcontext())
def default_place(place: Any) -> contextlib.AbstractContextManager[None]:
    """Within it, the tensors that this thread makes from nothing land on `place`."""
    if not HAS_ACCELERATOR or str(framework._current_expected_place_()) == str(place):
        return contextlib.nullcontext()
    device = device_at(place)
    return _with_own_place(paddle.CPUPlace() if device.name == CPU else place_of(device.name, device.index))


@contextlib.contextmanager
def _with_own_place(place: Any) -> Iterator[None]:
    _let_threads_have_places()
    previous, _own.place, of_tracer = _own.place, place, _swap_place(place)
    try:
        yield
    finally:
        _own.place = previous
        _swap_place(of_tracer)


@functools.cache
def _let_threads_have_places() -> None:
    """Paddle keeps one default place for all threads. Many modules hold its getter, so that gets new code."""
    getter = framework._current_expected_place_
    stock = vars(framework).setdefault("_normdispatch_stock_place", FunctionType(getter.__code__, vars(framework)))
    vars(framework)["_normdispatch_place"] = lambda: stock() if _own.place is None else _own.place
    getter.__code__ = compile("lambda: _normdispatch_place()", __file__, "eval").co_consts[0]
