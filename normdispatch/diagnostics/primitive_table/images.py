"""Convolutions, pooling, interpolation and padding. Images have their channels first."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from normdispatch.diagnostics.primitive_table.row import (
    Function,
    Row,
    moved_back,
    moving,
)
from normdispatch.dtypes import Array

_BORDER = (0, 0), (0, 0), (1, 1), (1, 1)
_DENSE, _DEPTHWISE = "oc", "c1"  # These are the first two axes of the filters, where o counts the outputs.


def _windows(x: Array, stride: int, border: float = 0) -> Array:
    """Return each 3 by 3 window of an image with a border of one, on two further axes."""
    return sliding_window_view(np.pad(x, _BORDER, constant_values=border), (3, 3), (2, 3))[:, :, ::stride, ::stride]


class _Convolution:
    """A convolution and its two gradients. A transposed one is the same three functions in other roles."""

    def __init__(self, filters: str, stride: int) -> None:
        self._stride = stride
        self._filters, self._output = f"{filters.replace('1', 'z')}ij", f"b{filters[0]}yx"

    def forward(self, x: Array, filters: Array) -> Array:
        return _einsum(f"bcyxij,{self._filters}->{self._output}", _windows(x, self._stride), filters)

    def to_image(self, g: Array, filters: Array) -> Array:
        windows = _einsum(f"{self._output},{self._filters}->bcyxij", g, filters)
        batch, channels, height, width = windows.shape[:4]
        image = np.zeros((batch, channels, height * self._stride, width * self._stride))
        return moved_back(windows, lambda x: _windows(x, self._stride), image)[0]

    def to_filters(self, g: Array, x: Array, filters: Array) -> Array:
        axes = self._filters.replace("z", "")
        return _einsum(f"{self._output},bcyxij->{axes}", g, _windows(x, self._stride)).reshape(filters.shape)


def _einsum(formula: str, a: Array, b: Array) -> Array:
    return np.asarray(np.einsum(formula, a, b, optimize=True))


def _convolution(name: str, op: str, filters: str, stride: int) -> Row:
    convolution = _Convolution(filters, stride)
    return Row(
        name,
        op,
        f"bcyx {filters.replace('o', 'k')}33",
        lambda p, x, w: p.nn.functional.conv2d(x, w, stride=stride, padding=1, groups=x.shape[1] // w.shape[1]),
        convolution.forward,
        lambda g, y, x, w: (convolution.to_image(g, w), convolution.to_filters(g, x, w)),
        is_product=True,
    )


def _transposed_convolution(name: str, filters: str) -> Row:
    convolution = _Convolution(filters, 2)

    def run(p: Any, x: Any, w: Any) -> Any:
        groups = x.shape[1] if filters == _DEPTHWISE else 1
        return p.nn.functional.conv2d_transpose(x, w, stride=2, padding=1, output_padding=1, groups=groups)

    def gradients(g: Array, y: Array, x: Array, w: Array) -> tuple[Array, Array]:
        return convolution.forward(g, w), convolution.to_filters(x, g, w)

    inputs = f"bcyx {filters.replace('o', 'c')}33"
    return Row(name, name, inputs, run, convolution.to_image, gradients, is_product=True)


def _max_pool_gradients(g: Array, y: Array, x: Array) -> tuple[Array, ...]:
    is_largest = _windows(x, 2, -np.inf) == y[..., None, None]
    return moved_back(g[..., None, None] * is_largest, lambda x: _windows(x, 2), x)


def _resampling(name: str, op: str, run: Function, weights: Function) -> Row:
    """`weights` takes the length of an axis, and gives the matrix that resamples it."""
    return Row(
        name,
        op,
        "bcyx",
        lambda p, x: run(p.nn.functional, x),
        lambda x: weights(x.shape[2]) @ x @ weights(x.shape[3]).T,
        lambda g, y, x: (weights(x.shape[2]).T @ g @ weights(x.shape[3]),),
    )


def _doubling(mode: str, weight_at: Function) -> Row:
    """`weight_at` gives the weight of a pixel at some distance. Pixels beyond an edge repeat the last one."""

    def weights(length: int) -> Array:
        centres, pixels = np.arange(2 * length) / 2 - 0.25, np.arange(-2, length + 2)
        return np.asarray(weight_at(abs(centres[:, None] - pixels)) @ np.eye(length)[pixels.clip(0, length - 1)])

    def run(functional: Any, x: Any) -> Any:
        return functional.interpolate(x, [2 * x.shape[2], 2 * x.shape[3]], mode=mode)

    return _resampling(f"interpolate {mode}", f"{mode}_interp_v2", run, weights)


def _cubic(distance: Array) -> Array:
    """This is Keys's kernel, with Paddle's a = -0.75."""
    near, far = np.polyval([1.25, -2.25, 0, 1], distance), -0.75 * np.polyval([1, -5, 8, -4], distance)
    return np.select([distance <= 1, distance < 2], [near, far])


def _padding(mode: str, numpy_mode: str) -> Row:
    return moving(
        f"pad3d {mode}",
        "pad3d",
        "bc1yx",
        lambda p, x: p.nn.functional.pad(x, [1, 2, 3, 1, 0, 0], mode, data_format="NCDHW"),
        lambda x: np.pad(x, [(0, 0), (0, 0), (0, 0), (3, 1), (1, 2)], numpy_mode),  # type: ignore[call-overload]
    )


def _pixel_shuffle(x: Array) -> Array:
    batch, _, height, width = x.shape
    return (
        x.reshape(batch, -1, 2, 2, height, width).transpose(0, 1, 4, 2, 5, 3).reshape(batch, -1, 2 * height, 2 * width)
    )


ROWS = (
    _convolution("conv2d", "conv2d", _DENSE, 1),
    _convolution("conv2d with a stride", "conv2d", _DENSE, 2),
    _convolution("depthwise_conv2d", "depthwise_conv2d", _DEPTHWISE, 1),
    _transposed_convolution("conv2d_transpose", _DENSE),
    _transposed_convolution("depthwise_conv2d_transpose", _DEPTHWISE),
    Row(
        "max_pool2d",
        "pool2d",
        "bcyx",
        lambda p, x: p.nn.functional.max_pool2d(x, 3, 2, 1),
        lambda x: _windows(x, 2, -np.inf).max((-2, -1)),
        _max_pool_gradients,
    ),
    _resampling("avg_pool2d", "pool2d", lambda f, x: f.avg_pool2d(x, 2), lambda n: np.eye(n // 2).repeat(2, 1) / 2),
    _resampling(
        "adaptive_avg_pool2d", "pool2d", lambda f, x: f.adaptive_avg_pool2d(x, 1), lambda n: np.ones((1, n)) / n
    ),
    _doubling("nearest", lambda distance: distance < 0.5),
    _doubling("bilinear", lambda distance: np.maximum(1 - distance, 0)),
    _doubling("bicubic", _cubic),
    moving(
        "pad", "pad", "mn", lambda p, x: p.nn.functional.pad(x, [1, 2, 3, 0]), lambda x: np.pad(x, [(1, 2), (3, 0)])
    ),
    _padding("constant", "constant"),
    _padding("reflect", "reflect"),
    _padding("replicate", "edge"),
    moving("pixel_shuffle", "pixel_shuffle", "bcyx", lambda p, x: p.nn.functional.pixel_shuffle(x, 2), _pixel_shuffle),
)
