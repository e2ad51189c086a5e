"""Hands Paddle's tensors to the C functions of rms_norm.c."""

import ctypes
import importlib.resources
import math

import paddle
from paddle import Tensor

import normdispatch as nd


def load_library() -> ctypes.CDLL:
    return ctypes.CDLL(str(importlib.resources.files(__package__) / "librms_norm.so"))


class RmsNorm:
    """normdispatch passes only checked, contiguous, non-empty tensors, of the declared device and dtype."""

    def __init__(self, library: ctypes.CDLL) -> None:
        scalars = (ctypes.c_int64, ctypes.c_int64, ctypes.c_double, ctypes.c_double)
        self._forward, self._backward = library.rms_norm_forward, library.rms_norm_backward
        self._forward.argtypes = (ctypes.c_void_p,) * 3 + scalars
        self._backward.argtypes = (ctypes.c_void_p,) * 5 + scalars
        self._forward.restype = self._backward.restype = None
        self._max_width = ctypes.c_int64.in_dll(library, "rms_norm_max_width").value

    def supports(self, call: nd.Call) -> nd.Refusal | None:
        if call.inputs["x"].shape[-1] > self._max_width:
            return nd.Refusal(f"takes rows of at most {self._max_width} values")
        return None

    def forward(self, x: Tensor, weight: Tensor, epsilon: float, *, weight_offset: float = 0.0) -> Tensor:
        y = paddle.empty_like(x)
        self._forward(*_addresses(x, weight, y), *_rows_and_width(x), epsilon, weight_offset)
        return y

    def backward(
        self, grad: Tensor, x: Tensor, weight: Tensor, epsilon: float, *, weight_offset: float = 0.0
    ) -> tuple[Tensor, Tensor]:
        dx, dweight = paddle.empty_like(x), paddle.empty_like(weight)
        self._backward(*_addresses(grad, x, weight, dx, dweight), *_rows_and_width(x), epsilon, weight_offset)
        return dx, dweight


def _addresses(*tensors: Tensor) -> list[int]:
    return [tensor.data_ptr() for tensor in tensors]


def _rows_and_width(x: Tensor) -> tuple[int, int]:
    return math.prod(x.shape[:-1]), x.shape[-1]
