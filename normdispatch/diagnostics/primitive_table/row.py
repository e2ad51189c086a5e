"""What a row of the table is, and the kinds of row whose gradients follow from their formula."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from normdispatch.dtypes import Array

Function = Callable[..., Any]

# The length of the axis that each letter stands for; a digit stands for itself. An image has the axes "bcyx".
# The large ones give every elementwise row 4,096 results or more.
SIZES = {
    "small": {"b": 2, "h": 3, "m": 5, "k": 4, "n": 6, "c": 4, "y": 6, "x": 8},
    "large": {"b": 2, "h": 33, "m": 65, "k": 16, "n": 72, "c": 8, "y": 34, "x": 36},
}

ZERO_D, EMPTY = "0-d", "empty"

_STEP = 1e-6  # A central difference in float64 is then right to about nine digits.
_IRREGULAR_GRADIENTS = {"reshape": "reshape2_grad", "flatten_contiguous_range": "flatten_grad"}


class Row(NamedTuple):
    name: str
    op: str  # as Paddle's black lists name it, which is often not the kernel's name; commas part several
    # Each input has its axes, and after a colon its kind: wide, positive, fraction, whole, bool,
    # index (into axis m), or order (of axis m, with no repeats).
    inputs: str
    run: Function  # (paddle, *tensors); a row without gradients may return a tuple
    expect: Function  # (*arrays)
    gradients: Function | None = None  # (grad, y, *arrays), one for each float input; the last may be left out
    is_product: bool = False
    is_strided: bool = False  # it runs other kernels under FLAGS_use_stride_kernel=0
    takes_any_shape: bool = False
    variant: str = ""  # a half type, ZERO_D or EMPTY

    @property
    def backward_name(self) -> str:
        return f"{self.name} backward"

    @property
    def backward_op(self) -> str:
        return _IRREGULAR_GRADIENTS.get(self.op, f"{self.op}_grad")

    def op_of(self, name: str) -> str:
        """Return the black list's name for this row's forward or for its backward."""
        return self.op if name == self.name else self.backward_op


def kernel(paddle: Any, name: str, *arguments: Any) -> Any:
    """Run one kernel, for an op whose public function runs others too. The arguments are those of Paddle's ops.yaml."""
    return getattr(paddle.base.core.eager.ops, name)(*arguments)


def summed_to(values: Array, like: Array) -> Array:
    """Return the gradient of broadcasting `like` to the shape of `values`."""
    values = values.sum(tuple(range(values.ndim - like.ndim)))
    return np.asarray(values.sum(tuple(axis for axis, size in enumerate(like.shape) if size == 1), keepdims=True))


def moved_back(grad: Array, move: Function, *arrays: Array) -> tuple[Array, ...]:
    """Return the gradients of a function that only copies floats or writes zeros, by having it move their numbers."""

    def gradient(position: int, x: Array) -> Array:
        operands = [np.zeros_like(it) if it.dtype == np.float64 else it for it in arrays]
        operands[position] = np.arange(1.0, x.size + 1).reshape(x.shape)
        return np.bincount(move(*operands).astype(int).ravel(), grad.ravel(), x.size + 1)[1:].reshape(x.shape)

    return tuple(gradient(position, x) for position, x in enumerate(arrays) if x.dtype == np.float64)


def moving(name: str, op: str, inputs: str, run: Function, expect: Function) -> Row:
    return Row(name, op, inputs, run, expect, lambda g, y, *arrays: moved_back(g, expect, *arrays))


def elementwise(name: str, op: str, inputs: str, run: Function, expect: Function, trained: int | None = None) -> Row:
    """Its inputs may broadcast. `trained` is the number of them that get a gradient, if not all do."""

    def gradient(grad: Array, position: int, arrays: tuple[Array, ...]) -> Array:
        before, x, after = arrays[:position], arrays[position], arrays[position + 1 :]
        rise = expect(*before, x + _STEP, *after) - expect(*before, x - _STEP, *after)
        return summed_to(grad * rise / (2 * _STEP), x)

    def gradients(grad: Array, y: Array, *arrays: Array) -> tuple[Array, ...]:
        return tuple(gradient(grad, position, arrays) for position in range(trained or len(arrays)))

    return Row(name, op, inputs, run, expect, gradients, takes_any_shape=True)
