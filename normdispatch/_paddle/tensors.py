"""Describing, making, reading and copying tensors, in ways that need no kernel of their device."""

from __future__ import annotations

import contextlib
import functools
import importlib
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.base import core

from normdispatch._paddle.devices import HAS_ACCELERATOR, host_place, is_gpu, is_on, wait_for
from normdispatch._paddle.symbols import (
    IS_KNOWN_RELEASE,
    OPS,
    STORAGE,
    TENSOR,
    missing_symbols,
    native_address,
    needs,
    symbol,
)
from normdispatch.dtypes import FLOATS, Array, dtype_name, narrow
from normdispatch.errors import is_out_of_memory

Tensors = Mapping[str, Tensor]

# The public functions check their arguments in Python, which costs more than these ops do.
multiply: Callable[[Tensor, Tensor], Tensor] = symbol(OPS + "multiply", paddle.multiply)
reshape: Callable[[Tensor, list[int]], Tensor] = symbol(OPS + "reshape", paddle.reshape)
transpose: Callable[[Tensor, list[int]], Tensor] = symbol(OPS + "transpose", paddle.transpose)
cast: Callable[[Tensor, Any], Tensor] = symbol(OPS + "cast", paddle.cast)
version: Callable[[Tensor], int] = symbol(TENSOR + "_inplace_version")
# This gives the second tensor the data and shape of the first. Its history stays, and no other tensor is affected.
lend_storage: Callable[[Tensor, Tensor], None] = symbol(TENSOR + "_share_underline_tensor_to")

_HOST = paddle.CPUPlace()

# Where Paddle's dtypes are singletons, their ids are the cheapest key. The tuple keeps those ids taken.
_DTYPES = tuple(getattr(paddle, name) for name in (*FLOATS, "bool", "int32", "int64"))
_DTYPE_NAMES_BY_ID = {id(dtype): dtype_name(dtype) for dtype in _DTYPES}


def tensor_dtype(tensor: Any) -> str:
    dtype = tensor.dtype
    return _DTYPE_NAMES_BY_ID.get(id(dtype)) or dtype_name(dtype)


def promote(a: paddle.dtype, b: paddle.dtype) -> paddle.dtype:
    """The dtype of an op on tensors of two float dtypes."""
    return a if a == b else paddle.float64 if paddle.float64 in (a, b) else paddle.float32


@needs(TENSOR + "_is_initialized", TENSOR + "_is_dense_tensor_hold_allocation", otherwise=lambda tensor: True)
def is_allocated(tensor: Tensor) -> bool:
    """Ask this first, because reading the place or the strides of an unallocated tensor can crash."""
    return bool(tensor._is_initialized() or (0 in tensor.shape and tensor._is_dense_tensor_hold_allocation()))


@needs(TENSOR + "_is_initialized", TENSOR + "_place_str", otherwise=lambda value: None)
def python_fingerprint(value: Any) -> Hashable:
    """All that dispatch depends on in a tensor, or in a tuple of tensors and Nones.

    It is None unless every tensor is dense and holds data, and nothing is cached under None.
    """
    if type(value) is tuple:
        prints = tuple([() if item is None else _tensor_fingerprint(item) for item in value])
        return None if None in prints else prints
    return _tensor_fingerprint(value)


def _tensor_fingerprint(tensor: Any) -> Hashable:
    if not (isinstance(tensor, Tensor) and tensor._is_initialized() and tensor.is_dense()):
        return None
    place = HAS_ACCELERATOR and tensor._place_str
    return tensor_dtype(tensor), place, tensor.is_contiguous(), tensor.stop_gradient, *tensor.shape


def _compiled(name: str) -> Any:
    """It is None if the install had no compiler, or the module does not fit this Paddle."""
    with contextlib.suppress(ImportError, TypeError, AttributeError):
        module = importlib.import_module(f"{__package__}.{name}")
        fingerprinter = module.Fingerprinter(Tensor, _DTYPES, HAS_ACCELERATOR)
        return None if missing_symbols() else (module, fingerprinter.fingerprint)
    return None


_direct = _compiled("_direct") if IS_KNOWN_RELEASE else None
fingerprint: Callable[[Any], Hashable] = (_direct or _compiled("_speedups") or (None, python_fingerprint))[1]


@functools.cache
def host_allocator(dtype: str) -> tuple[Callable[[Tensor, Any, Any], Tensor], Any, Any]:
    """Return an `empty_like` for the CPU, and the dtype and the place to call it with."""
    if _direct and (to_python := native_address("_ZN6paddle6pybind10ToPyObjectERKNS_6TensorEb")):
        return _direct[0].HostAllocator(Tensor, to_python).empty_like, int(getattr(paddle, dtype)), 0
    place = core.Place()  # Ops convert a generic place faster.
    place.set_place(_HOST)
    return core.eager.ops.empty_like, getattr(paddle, dtype), place


def from_values(values: Array, dtype: str, place: Any) -> Tensor:
    return paddle.to_tensor(narrow(values, dtype), place=place)


def to_array(tensor: Tensor) -> Array:
    wait_for(tensor.place)
    return np.asarray(tensor.numpy())


_full: Callable[..., Tensor] = symbol(OPS + "full", lambda shape, value, dtype, _: paddle.full(shape, value, dtype))


def scalar(value: float, dtype: str, place: Any) -> Tensor:
    """A 0-d tensor that nobody may write to. An upload at every call would stall a device, and break a capture."""
    if is_gpu(place):
        return _full([], value, getattr(paddle, dtype), place)
    return _uploaded(("scalar", repr(value), dtype), place, lambda: narrow(np.array(value), dtype))


def integers(start: int, count: int, place: Any) -> Tensor:
    """So many int64 values from `start` on, which nobody may write to. A GPU's arange reads its bounds on the host."""
    if is_gpu(place):
        return _full([count], 1, paddle.int64, place).cumsum(0) + _full([], start - 1, paddle.int64, place)
    return _uploaded(("integers", start, count), place, lambda: np.arange(start, start + count, dtype=np.int64))


_MOST_UPLOADS = 256
_uploads: dict[Hashable, Tensor] = {}


def _uploaded(name: Hashable, place: Any, make: Callable[[], Array]) -> Tensor:
    """A plug-in device's own fill may be missing or wrong, so its constants come from the host, once."""
    key = name, str(place)
    if (tensor := _uploads.get(key)) is None:
        if len(_uploads) >= _MOST_UPLOADS:
            _uploads.clear()
        tensor = _uploads[key] = paddle.to_tensor(make(), place=place)
    return tensor.detach()


def zeros(shape: Sequence[int], dtype: str, place: Any) -> Tensor:
    if is_gpu(place):
        return _full(list(shape), 0, getattr(paddle, dtype), place)
    return paddle.to_tensor(np.zeros(shape, np.uint16 if dtype == "bfloat16" else dtype), place=place)


@needs(OPS + "empty", STORAGE + "set", otherwise=lambda array: paddle.to_tensor(array, place=_HOST))
def wrap_array(array: Array) -> Tensor:
    """A CPU tensor over the array's own memory, which keeps the array alive. Tensor's constructor is far slower."""
    tensor = core.eager.ops.empty([1], paddle.float32, _HOST)
    tensor.get_tensor().set(array, _HOST, True)
    return tensor


@needs(OPS + "empty", STORAGE + "_clear", STORAGE + "_set_dims", STORAGE + "_mutable_data")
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


@needs(TENSOR + "_copy_to", otherwise=lambda tensor, place: paddle.to_tensor(to_array(tensor), place=place))
def copy_to(tensor: Tensor, place: Any) -> Tensor:
    """A copy to a GPU is queued on Paddle's stream. Within one it is a kernel, which a graph can capture."""
    if is_gpu(place) and is_on(tensor, place):
        return tensor.detach().clone()
    wait_for(tensor.place)
    if is_gpu(place) and tensor.place.is_cpu_place():
        # Paddle frees the source from a stream callback. NumPy's memory would need the GIL there, which a wait holds.
        tensor = tensor._copy_to(host_place(), True)
    copy = tensor._copy_to(place, not is_gpu(place))
    copy.stop_gradient = True
    return copy


@needs(
    *(STORAGE + name for name in ("_share_data_with", "_set_dims", "_slice", "_copy")),
    otherwise=lambda tensor, start, stop: to_array(tensor).reshape(-1)[start:stop],
)
def read_elements(tensor: Tensor, start: int, stop: int) -> Array:
    """A flat range of a contiguous tensor. Unlike numpy(), it copies only that range."""
    wait_for(tensor.place)
    flat = core.DenseTensor()
    flat._share_data_with(tensor.get_tensor())
    flat._set_dims([math.prod(tensor.shape)])
    return np.array(flat._slice(start, stop)._copy(host_place()))


@needs(
    *(STORAGE + name for name in ("_share_data_with", "_set_dims", "_slice")),
    otherwise=lambda flat, shape: flat[1:].reshape(shape),
)
def shift_by_one_element(flat: Tensor, shape: tuple[int, ...]) -> Tensor:
    """All but the first element, over the same memory, as a leaf."""
    rest = flat.get_tensor()._slice(1, flat.shape[0])
    rest._set_dims(list(shape))
    shifted = Tensor()
    shifted.get_tensor()._share_data_with(rest)
    return shifted


@needs(STORAGE + "_share_data_with")
def overwrite_storage(tensor: Tensor, source: Tensor) -> None:
    """As lend_storage(source, tensor), but every handle of `tensor` sees it, the autograd engine's included."""
    tensor.get_tensor()._share_data_with(source.get_tensor())


def view(tensor: Tensor) -> Tensor:
    """A new tensor, and a new graph node, over the same memory."""
    return reshape(tensor, tensor.shape)


def contiguous(tensor: Tensor) -> Tensor:
    """Tensor.contiguous() would change the caller's tensor, so it is given a view."""
    return tensor if tensor.is_contiguous() else made_contiguous(view(tensor))


def made_contiguous(own_view: Tensor) -> Tensor:
    """This may change the view, so nobody else may hold it. Paddle's own way needs a kernel that some devices lack."""
    try:
        return own_view.contiguous()
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        return copy_to(wrap_array(np.ascontiguousarray(to_array(own_view))), own_view.place)


def sgd_step(weight: Tensor, rate: Tensor, grad: Tensor) -> Tensor:
    """The optimiser's kernel alone. It changes `weight` and returns it. Without it, the report says that sgd raises."""
    core.eager.ops.sgd_(weight, rate, grad, None, False)
    return weight
