"""The private Paddle calls of dispatch, ops and diagnostics. The tests run it on each supported release."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np
import paddle
from paddle import Tensor, pir_utils
from paddle.base import core, dygraph_utils, framework
from paddle.nn.layer.norm import _BatchNormBase

from normdispatch.dispatch.dtypes import FLOATS, Array, dtype_name

Result = TypeVar("Result")

is_grad_enabled: Callable[[], bool] = core._has_grad
set_grad_enabled: Callable[[bool], None] = core._set_has_grad
is_capturing_graph: Callable[[], bool] = core.is_cuda_graph_capturing
# Installs the callback through which SOT translates Python frames, and returns the one before.
set_frame_translator: Callable[[Any], Any] = core.set_eval_frame
multiply: Callable[[Tensor, Tensor], Tensor] = core.eager.ops.multiply
reshape: Callable[[Tensor, list[int]], Tensor] = core.eager.ops.reshape
transpose: Callable[[Tensor, list[int]], Tensor] = core.eager.ops.transpose
cast: Callable[[Tensor, Any], Tensor] = core.eager.ops.cast
version: Callable[[Tensor], int] = Tensor._inplace_version
add_grad_hook: Callable[[Tensor, Callable[[Tensor], Tensor | None]], object] = Tensor._register_grad_hook
# Runs once, when the next backward ends, which may be one that is nested in the current one.
add_final_hook: Callable[[Callable[[], None]], None] = core.eager._add_backward_final_hook
# Gives the second tensor the data and shape of the first. Its history stays, and no other tensor is affected.
lend_storage: Callable[[Tensor, Tensor], None] = Tensor._share_underline_tensor_to

BatchNormBase: Any = _BatchNormBase

_HOST = paddle.CPUPlace()

# Where Paddle's dtypes are singletons, their ids are the cheapest key. The tuple keeps those ids taken.
_DTYPES = tuple(getattr(paddle, name) for name in (*FLOATS, "bool", "int32", "int64"))
_DTYPE_NAMES_BY_ID = {id(dtype): dtype_name(dtype) for dtype in _DTYPES}

# Reading a place costs more than a small kernel, and without any accelerator it can only be the CPU.
_HAS_ACCELERATOR = bool(
    paddle.is_compiled_with_cuda()
    or paddle.is_compiled_with_xpu()
    or paddle.device.is_compiled_with_ipu()
    or paddle.device.get_all_custom_device_type()
)


def python_fingerprint(value: Any) -> Hashable:
    """All that dispatch depends on in a tensor, or in a tuple of tensors and Nones.

    None unless every tensor is dense and holds data.
    """
    if type(value) is tuple:
        prints = tuple([() if item is None else _tensor_fingerprint(item) for item in value])
        return None if None in prints else prints
    return _tensor_fingerprint(value)


def _tensor_fingerprint(tensor: Any) -> Hashable:
    if not (isinstance(tensor, Tensor) and tensor._is_initialized() and tensor.is_dense()):
        return None
    place = _HAS_ACCELERATOR and tensor._place_str
    return tensor_dtype(tensor), place, tensor.is_contiguous(), tensor.stop_gradient, *tensor.shape


fingerprint: Callable[[Any], Hashable]
try:
    from normdispatch.dispatch._speedups import Fingerprinter

    fingerprint = Fingerprinter(Tensor, _DTYPES, _HAS_ACCELERATOR).fingerprint
except (ImportError, TypeError):  # installed without a compiler, or a Paddle that it does not know
    fingerprint = python_fingerprint


def xpu_count() -> int:
    return int(core.get_xpu_device_count()) if paddle.is_compiled_with_xpu() else 0


def tensor_dtype(tensor: Any) -> str:
    dtype = tensor.dtype
    return _DTYPE_NAMES_BY_ID.get(id(dtype)) or dtype_name(dtype)


def is_traced(value: object) -> bool:
    # Not isinstance: in dynamic mode, Variable claims every eager tensor as its own.
    return issubclass(type(value), (paddle.pir.Value, framework.Variable))


def is_allocated(tensor: Tensor) -> bool:
    """Ask this first: reading the place or the strides of an unallocated tensor can crash."""
    return bool(tensor._is_initialized() or (0 in tensor.shape and tensor._is_dense_tensor_hold_allocation()))


def is_on(tensor: Tensor, place: Any) -> bool:
    return not _HAS_ACCELERATOR or bool(tensor.place._equals(place))


def is_on_host(tensor: Tensor) -> bool:
    return not _HAS_ACCELERATOR or bool(tensor.place.is_cpu_place())


def copy_to(tensor: Tensor, place: Any) -> Tensor:
    copy = tensor._copy_to(place, True)
    copy.stop_gradient = True
    return copy


def read_elements(tensor: Tensor, start: int, stop: int) -> Array:
    """A flat range of a contiguous tensor. It runs no device kernel, and unlike numpy() copies only that range."""
    flat = core.DenseTensor()
    flat._share_data_with(tensor.get_tensor())
    flat._set_dims([math.prod(tensor.shape)])
    return np.array(flat._slice(start, stop)._copy(host_place()))


def shift_by_one_element(flat: Tensor, shape: tuple[int, ...]) -> Tensor:
    """All but the first element, over the same memory, as a leaf. It runs no device kernel."""
    rest = flat.get_tensor()._slice(1, flat.shape[0])
    rest._set_dims(list(shape))
    shifted = Tensor()
    shifted.get_tensor()._share_data_with(rest)
    return shifted


def wrap_array(array: Array) -> Tensor:
    """A CPU tensor over the array's own memory, which keeps the array alive. Tensor's constructor is far slower."""
    tensor = core.eager.ops.empty([1], paddle.float32, _HOST)
    tensor.get_tensor().set(array, _HOST, True)
    return tensor


@functools.cache
def host_place() -> Any:
    """The CPU as a generic Place, which is the only kind that some calls take."""
    return core.eager.ops.empty([1], paddle.float32, _HOST).place


def _plug_in_name(device: str) -> str:
    """As Paddle spells it, which may be in upper case."""
    return str(next(name for name in paddle.device.get_all_custom_device_type() if name.lower() == device))


def place_of(device: str, index: int) -> Any:
    if device == "cpu":
        return host_place()  # ops convert a generic place faster
    built_in = {"gpu": paddle.CUDAPlace, "xpu": paddle.XPUPlace}
    return built_in[device](index) if device in built_in else paddle.CustomPlace(_plug_in_name(device), index)


def allocator(shape: list[int], dtype: str, place: Any) -> Callable[[], Tensor]:
    if not isinstance(place, paddle.CustomPlace):
        return functools.partial(core.eager.ops.empty, shape, getattr(paddle, dtype), place)
    code = getattr(core.VarDesc.VarType, dtype.upper().replace("BFLOAT", "BF").replace("FLOAT", "FP"))

    def allocate() -> Tensor:
        tensor = core.eager.ops.empty([1], paddle.float32, _HOST)
        storage = tensor.get_tensor()
        storage._clear()
        storage._set_dims(shape)
        storage._mutable_data(place, code)
        return tensor

    return allocate


def stream_reader(device: str, index: int) -> Callable[[], int]:
    """paddle.device.current_stream wraps these, slowly."""
    if device in ("cpu", "xpu"):
        raise ValueError(f"Paddle gives out no stream for {device}")
    if device == "gpu":
        return lambda: core._get_current_stream(index).cuda_stream
    name = _plug_in_name(device)
    return lambda: core._get_current_custom_device_stream(name, index).raw_stream


def view(tensor: Tensor) -> Tensor:
    """A new tensor, and a new graph node, over the same memory."""
    return reshape(tensor, tensor.shape)


def overwrite_storage(tensor: Tensor, source: Tensor) -> None:
    """As lend_storage(source, tensor), but seen through every handle of `tensor`, the autograd engine's included."""
    tensor.get_tensor()._share_data_with(source.get_tensor())


def sgd_step(weight: Tensor, rate: Tensor, grad: Tensor) -> Tensor:
    """The optimiser's kernel alone, without those that make its rate. It changes `weight`, and returns it."""
    core.eager.ops.sgd_(weight, rate, grad, None, False)
    return weight


def append_activation(tensor: Tensor, name: str | None) -> Tensor:
    """As Paddle's legacy layers do it, whose defaults are not those of paddle.nn.functional."""
    if is_traced(tensor):
        return pir_utils.append_activation_in_pir(tensor, name)
    return dygraph_utils._append_activation_in_dygraph(tensor, act=name)


class _NeverApplied(paddle.autograd.PyLayer):  # type: ignore[misc]
    forward = backward = staticmethod(lambda context: None)


# A PyLayer's context on its own: it holds tensors in a way that obeys saved_tensors_hooks, and so recompute.
new_saved_tensor_store: Callable[[], Any] = _NeverApplied._backward_function


def saved_tensor_hooks_active() -> bool:
    """Paddle has no query for this, but refuses a second pair of hooks."""
    try:
        core.eager.register_saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor)
    except ValueError:
        return True
    core.eager.reset_saved_tensors_hooks()
    return False


def is_isolation_needed() -> bool:
    """Whether Isolated(place, grad=False) could change anything."""
    return _HAS_ACCELERATOR or is_grad_enabled()


class Isolated:
    """Within it, this thread runs Paddle ops on `place`, in the dtypes asked for, and with the given grad mode."""

    __slots__ = ("_amp_level", "_grad", "_place", "_previous_grad", "_previous_place")

    def __init__(self, place: Any | None, grad: bool) -> None:
        self._place, self._grad = place, grad

    def __enter__(self) -> None:
        self._previous_grad = is_grad_enabled()
        set_grad_enabled(self._grad)
        # AMP is off on the CPU unless an accelerator is present, and reading its level is slow.
        if _HAS_ACCELERATOR:
            amp = core._get_amp_attrs()
            self._amp_level = amp._amp_level
            amp._amp_level = core.AmpLevel.O0
        if self._place is not None:
            tracer = framework._dygraph_tracer()
            self._previous_place = tracer._expected_place
            tracer._expected_place = self._place

    def __exit__(self, *exception: object) -> None:
        if self._place is not None:
            framework._dygraph_tracer()._expected_place = self._previous_place
        if _HAS_ACCELERATOR:
            core._get_amp_attrs()._amp_level = self._amp_level
        set_grad_enabled(self._previous_grad)


def call_isolated(place: Any | None, grad: bool, function: Callable[..., Result], /, *arguments: Any) -> Result:
    """As within Isolated, for hot paths. It is cheaper, and no Ctrl-C can skip the restoring of the grad mode."""
    previous = is_grad_enabled()
    try:
        if _HAS_ACCELERATOR:
            with Isolated(place, grad):
                return function(*arguments)
        set_grad_enabled(grad)
        return function(*arguments)
    finally:
        set_grad_enabled(previous)
