"""Products, arithmetic, reductions and logic."""

from __future__ import annotations

import numpy as np

from normdispatch.diagnostics.primitive_table.row import (
    Function,
    Row,
    elementwise,
    moving,
    summed_to,
)
from normdispatch.dtypes import Array


def _flipped(x: Array) -> Array:
    return x.swapaxes(-1, -2)


def _product(name: str, op: str, inputs: str, function: str = "matmul") -> Row:
    def gradients(g: Array, y: Array, a: Array, b: Array) -> tuple[Array, Array]:
        return summed_to(g @ _flipped(b), a), summed_to(_flipped(a) @ g, b)

    return Row(name, op, inputs, lambda p, a, b: getattr(p, function)(a, b), np.matmul, gradients, is_product=True)


def _smooth(name: str, op: str, inputs: str, expect: Function) -> Row:
    return elementwise(name, op, inputs, lambda p, *tensors: getattr(p, name)(*tensors), expect)


def _stepped(name: str, op: str, inputs: str, expect: Function) -> Row:
    return Row(name, op, inputs, lambda p, *tensors: getattr(p, name)(*tensors), expect, takes_any_shape=True)


def _reduction(name: str, op: str, gradients: Function | None = None, inputs: str = "bhmn") -> Row:
    return Row(
        name,
        op,
        inputs,
        lambda p, x: getattr(x, name)(-1),
        lambda x: getattr(x, name)(-1),
        gradients,
        takes_any_shape=True,
    )


def _to_the_chosen(g: Array, y: Array, x: Array) -> tuple[Array]:
    return (g[..., None] * (x == y[..., None]),)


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
    _smooth("add", "elementwise_add", "bhmn b1mn", np.add),
    _smooth("subtract", "elementwise_sub", "bmn bm1", np.subtract),
    _smooth("multiply", "elementwise_mul", "bmn n", np.multiply),
    _smooth("divide", "elementwise_div", "bmn bm1:positive", np.divide),
    _smooth("maximum", "elementwise_max", "mn mn", np.maximum),
    _smooth("minimum", "elementwise_min", "mn mn", np.minimum),
    Row("add_n", "sum", "mn mn mn", lambda p, *terms: p.add_n(list(terms)), lambda a, b, c: a + b + c),
    Row("scale", "scale", "mn", lambda p, x: p.scale(x, 1.5, 0.25), lambda x: x * 1.5 + 0.25),
    elementwise("pow", "pow", "mn", lambda p, x: x.pow(2), np.square),
    elementwise("clip", "clip", "mn", lambda p, x: x.clip(-0.5, 1.0), lambda x: x.clip(-0.5, 1)),
    _smooth("rsqrt", "rsqrt", "mn:positive", lambda x: x**-0.5),
    _smooth("sqrt", "sqrt", "mn:positive", np.sqrt),
    _smooth("square", "square", "mn", np.square),
    _smooth("exp", "exp", "mn", np.exp),
    _smooth("log", "log", "mn:positive", np.log),
    _smooth("abs", "abs", "mn", np.abs),
    _smooth("sin", "sin", "mn", np.sin),
    _smooth("cos", "cos", "mn", np.cos),
    _stepped("floor", "floor", "mn:wide", np.floor),
    Row("cast", "cast", "mn:bool", lambda p, x: x.astype("float32"), lambda x: x.astype(float)),
    Row("cast to bool", "cast", "mn:whole", lambda p, x: x.astype("bool"), lambda x: x != 0),
)

_REDUCTIONS = (
    _reduction("sum", "reduce_sum", lambda g, y, x: (g[..., None] * np.ones_like(x),)),
    _reduction("mean", "reduce_mean", lambda g, y, x: (g[..., None] * np.ones_like(x) / x.shape[-1],)),
    _reduction("max", "reduce_max", _to_the_chosen),
    _reduction("min", "reduce_min", _to_the_chosen, "mn"),
    _reduction("argmax", "arg_max"),
    _reduction("any", "reduce_any", inputs="hmnb:bool"),
    _reduction("cumsum", "cumsum", lambda g, y, x: (g[:, ::-1].cumsum(-1)[:, ::-1],), "mn"),
    Row("topk", "top_k_v2", "mn", lambda p, x: p.topk(x, 3), lambda x: (-np.sort(-x)[:, :3], np.argsort(-x)[:, :3])),
)

_LOGIC = (
    _stepped("equal", "equal", "mn:whole n:whole", np.equal),
    _stepped("not_equal", "not_equal", "mn:whole n:whole", np.not_equal),
    _stepped("less_than", "less_than", "mn:whole n:whole", np.less),
    _stepped("less_equal", "less_equal", "mn:whole n:whole", np.less_equal),
    _stepped("greater_than", "greater_than", "mn:whole n:whole", np.greater),
    _stepped("greater_equal", "greater_equal", "mn:whole n:whole", np.greater_equal),
    _stepped("logical_and", "logical_and", "mn:bool n:bool", np.logical_and),
    _stepped("bitwise_and", "bitwise_and", "mn:bool n:bool", np.bitwise_and),
    _stepped("logical_not", "logical_not", "mn:bool", np.logical_not),
    moving("where", "where", "mn:bool mn mn", lambda p, keep, a, b: p.where(keep, a, b), np.where),
    _stepped("tril", "tril", "bmn", np.tril)._replace(takes_any_shape=False),
)

ROWS = (*_PRODUCTS, *_ARITHMETIC, *_REDUCTIONS, *_LOGIC)
