"""The Paddle ops that the composed paths and a Llama need, each beside what it means in NumPy.

A row runs one kernel and no other, so that a fault has one name. The parent process reads this table too, so `paddle`
is an argument here and not an import.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from normdispatch.dtypes import Array

# The length of the axis that each letter stands for. The large ones give every row 4,096 results or more.
SIZES = {
    "small": {"b": 2, "h": 3, "m": 5, "k": 4, "n": 6, "1": 1},
    "large": {"b": 2, "h": 33, "m": 65, "k": 16, "n": 72, "1": 1},
}


class Row(NamedTuple):
    name: str
    op: str  # as Paddle's black lists name it, which is often not the kernel's name; commas part several
    inputs: str  # axes for each, and after a colon its kind: positive, bool, whole, or index (into axis m)
    run: Callable[..., Any]  # (paddle, *tensors)
    expect: Callable[..., Any]  # (*arrays)
    gradients: Callable[..., tuple[Array, ...]] | None = None  # (grad, y, *arrays), one for each float input
    is_product: bool = False
    is_strided: bool = False  # it runs other kernels under FLAGS_use_stride_kernel=0

    @property
    def backward_name(self) -> str:
        return f"{self.name} backward"

    @property
    def backward_op(self) -> str:
        return "reshape2_grad" if self.op == "reshape" else f"{self.op}_grad"


def _summed_to(values: Array, like: Array) -> Array:
    """Return the gradient of broadcasting `like` to the shape of `values`."""
    values = values.sum(tuple(range(values.ndim - like.ndim)))
    return np.asarray(values.sum(tuple(axis for axis, size in enumerate(like.shape) if size == 1), keepdims=True))


def _scattered(values: Array, index: Any, like: Array) -> Array:
    """Return the gradient of like[index]."""
    result = np.zeros_like(like)
    np.add.at(result, index, values)
    return result


def _flipped(x: Array) -> Array:
    return x.swapaxes(-1, -2)


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def _silu_slope(x: Array) -> Array:
    return np.asarray(_sigmoid(x) * (1 + x * (1 - _sigmoid(x))))


def _softmax(x: Array) -> Array:
    return np.asarray(np.exp(x) / np.exp(x).sum(-1, keepdims=True))


def _is_label(x: Array, labels: Array) -> Array:
    return np.asarray(np.arange(x.shape[-1]) == labels)


def _product(name: str, op: str, inputs: str, function: str = "matmul") -> Row:
    def gradients(g: Array, y: Array, a: Array, b: Array) -> tuple[Array, Array]:
        return _summed_to(g @ _flipped(b), a), _summed_to(_flipped(a) @ g, b)

    return Row(name, op, inputs, lambda p, a, b: getattr(p, function)(a, b), np.matmul, gradients, is_product=True)


def _binary(
    name: str, op: str, inputs: str, expect: Callable[..., Any], slopes: Callable[..., Any] | None = None
) -> Row:
    def gradients(g: Array, y: Array, *operands: Array) -> tuple[Array, ...]:
        assert slopes is not None
        return tuple(_summed_to(g * slope, x) for slope, x in zip(slopes(*operands), operands, strict=True))

    return Row(name, op, inputs, lambda p, a, b: getattr(p, name)(a, b), expect, gradients if slopes else None)


def _reduction(name: str, op: str, gradients: Callable[..., Any] | None = None, inputs: str = "bhmn") -> Row:
    return Row(name, op, inputs, lambda p, x: getattr(x, name)(-1), lambda x: getattr(x, name)(-1), gradients)


def _activation(name: str, inputs: str, expect: Callable[..., Any], gradients: Callable[..., Any]) -> Row:
    return Row(name, name, inputs, lambda p, x: getattr(p.nn.functional, name)(x), expect, gradients)


def _repetition(name: str, op: str, argument: list[int]) -> Row:
    forward = lambda p, x: getattr(x, name)(argument), lambda x: x.repeat(3, 1)
    return Row(name, op, "m1n", *forward, lambda g, y, x: (_summed_to(g, x),))


def _sgd(paddle: Any, weight: Any, grad: Any, rate: Any) -> Any:
    from normdispatch._paddle.tensors import sgd_step

    return sgd_step(weight, rate, grad)


_PRODUCTS = (
    _product("matmul rank 2", "matmul_v2", "mk kn"),
    _product("matmul rank 3", "matmul_v2", "bmk bkn"),
    _product("matmul rank 4", "matmul_v2", "bhmk bhkn"),
    _product("matmul rank 3 by 2", "matmul_v2", "bmk kn"),
    Row(
        "matmul transposed",
        "matmul_v2",
        "km nk",
        lambda p, a, b: p.matmul(a, b, True, True),
        lambda a, b: a.T @ b.T,
        lambda g, y, a, b: (b.T @ g.T, g.T @ a.T),
        is_product=True,
    ),
    _product("bmm", "bmm", "bmk bkn", "bmm"),
)

_ARITHMETIC = (
    _binary("add", "elementwise_add", "bhmn b1mn", np.add, lambda a, b: (1, 1)),
    _binary("subtract", "elementwise_sub", "bmn bm1", np.subtract, lambda a, b: (1, -1)),
    _binary("multiply", "elementwise_mul", "bmn n", np.multiply, lambda a, b: (b, a)),
    _binary("divide", "elementwise_div", "bmn bm1:positive", np.divide, lambda a, b: (1 / b, -a / b**2)),
    _binary("maximum", "elementwise_max", "mn mn", np.maximum),
    Row("scale", "scale", "mn", lambda p, x: p.scale(x, 1.5, 0.25), lambda x: x * 1.5 + 0.25),
    Row("pow", "pow", "mn", lambda p, x: x.pow(2), np.square, lambda g, y, x: (2 * g * x,)),
    Row("rsqrt", "rsqrt", "mn:positive", lambda p, x: x.rsqrt(), lambda x: x**-0.5, lambda g, y, x: (-g * y**3 / 2,)),
    Row("exp", "exp", "mn", lambda p, x: x.exp(), np.exp),
    Row("cast", "cast", "mn:bool", lambda p, x: x.astype("float32"), lambda x: x.astype(float)),
    Row("cast to bool", "cast", "mn:whole", lambda p, x: x.astype("bool"), lambda x: x != 0),
    Row("sgd", "sgd", "mn mn 1:positive", _sgd, lambda weight, grad, rate: weight - rate * grad),
)

_ACTIVATIONS = (
    _activation("softmax", "bhmn", _softmax, lambda g, y, x: (y * (g - (g * y).sum(-1, keepdims=True)),)),
    _activation("silu", "mn", lambda x: x * _sigmoid(x), lambda g, y, x: (g * _silu_slope(x),)),
    Row(
        "swiglu",
        "swiglu",
        "mn mn",
        lambda p, gate, x: p.incubate.nn.functional.swiglu(gate, x),
        lambda gate, x: gate * _sigmoid(gate) * x,
        lambda g, y, gate, x: (g * x * _silu_slope(gate), g * gate * _sigmoid(gate)),
    ),
    Row(
        "cross_entropy",
        "softmax_with_cross_entropy",
        "bhnm bhn1:index",
        lambda p, x, labels: p.nn.functional.softmax_with_cross_entropy(x, labels),
        lambda x, labels: -np.log(np.take_along_axis(_softmax(x), labels, -1)),
        lambda g, y, x, labels: (g * (_softmax(x) - _is_label(x, labels)),),
    ),
)

_REDUCTIONS = (
    _reduction("sum", "reduce_sum", lambda g, y, x: (g[..., None] * np.ones_like(x),)),
    _reduction("mean", "reduce_mean", lambda g, y, x: (g[..., None] * np.ones_like(x) / x.shape[-1],)),
    _reduction("max", "reduce_max"),
    _reduction("argmax", "arg_max"),
    _reduction("any", "reduce_any", inputs="hmnb:bool"),
)

_LOGIC = (
    _binary("equal", "equal", "mn:whole n:whole", np.equal),
    _binary("not_equal", "not_equal", "mn:whole n:whole", np.not_equal),
    _binary("less_than", "less_than", "mn:whole n:whole", np.less),
    _binary("less_equal", "less_equal", "mn:whole n:whole", np.less_equal),
    _binary("greater_than", "greater_than", "mn:whole n:whole", np.greater),
    _binary("logical_and", "logical_and", "mn:bool n:bool", np.logical_and),
    _binary("bitwise_and", "bitwise_and", "mn:bool n:bool", np.bitwise_and),
    Row("logical_not", "logical_not", "mn:bool", lambda p, x: p.logical_not(x), np.logical_not),
    Row(
        "where",
        "where",
        "mn:bool mn mn",
        lambda p, keep, a, b: p.where(keep, a, b),
        np.where,
        lambda g, y, keep, a, b: (g * keep, g * ~keep),
    ),
    Row("tril", "tril", "bmn", lambda p, x: p.tril(x), np.tril),
)

_COPIES = (
    Row("full", "fill_constant", "mn", lambda p, x: p.full(x.shape, 2.5, x.dtype), lambda x: np.full_like(x, 2.5)),
    Row("full_like", "fill_any_like", "mn", lambda p, x: p.full_like(x, 2.5), lambda x: np.full_like(x, 2.5)),
    Row(
        "arange",
        "range,arange_tensor",
        "mn",
        lambda p, x: p.arange(x.shape[0] * x.shape[1], dtype="int64"),
        lambda x: np.arange(x.size),
    ),
    Row("assign", "assign", "mn", lambda p, x: x.clone(), np.copy),
    Row(
        "concat",
        "concat",
        "mk mn",
        lambda p, a, b: p.concat([a, b], -1),
        lambda a, b: np.concatenate([a, b], -1),
        lambda g, y, a, b: tuple(np.split(g, [a.shape[-1]], -1)),
    ),
    Row("stack", "stack", "mn mn", lambda p, a, b: p.stack([a, b]), lambda a, b: np.stack([a, b])),
    _repetition("expand", "expand_v2", [-1, 3, -1]),
    _repetition("tile", "tile", [1, 3, 1]),
    Row(
        "embedding",
        "lookup_table_v2",
        "mn bh:index",
        lambda p, table, ids: p.nn.functional.embedding(ids, table),
        lambda table, ids: table[ids],
        lambda g, y, table, ids: (_scattered(g, ids, table),),
    ),
    Row("gather", "gather", "mn m:index", lambda p, x, ids: p.gather(x, ids), lambda x, ids: x[ids]),
    Row("gather_nd", "gather_nd", "mn bh1:index", lambda p, x, ids: p.gather_nd(x, ids), lambda x, ids: x[ids[..., 0]]),
)

_VIEWS = (
    Row("contiguous", "transpose2", "mn", lambda p, x: x.transpose([1, 0]).contiguous(), _flipped),
    Row("transpose", "transpose2", "bmn", lambda p, x: x.transpose([0, 2, 1]), _flipped, lambda g, *_: (_flipped(g),)),
    Row("reshape", "reshape", "mn", lambda p, x: x.reshape([-1]), np.ravel, lambda g, y, x: (g.reshape(x.shape),)),
    Row("unsqueeze", "unsqueeze2", "mn", lambda p, x: x.unsqueeze(0), lambda x: x[None], lambda g, y, x: (g[0],)),
    Row("squeeze", "squeeze2", "1mn", lambda p, x: x.squeeze(0), lambda x: x[0]),
    Row("unbind", "unbind", "bmn", lambda p, x: x.unbind()[1], lambda x: x[1]),
    Row(
        "slice",
        "slice",
        "bmn",
        lambda p, x: x[..., 2:],
        lambda x: x[..., 2:],
        lambda g, y, x: (_scattered(g, np.s_[..., 2:], x),),
    ),
)

ROWS = {
    row.name: row for rows in (_PRODUCTS, _ARITHMETIC, _ACTIVATIONS, _REDUCTIONS, _LOGIC, _COPIES) for row in rows
} | {row.name: row._replace(is_strided=True) for row in _VIEWS}
