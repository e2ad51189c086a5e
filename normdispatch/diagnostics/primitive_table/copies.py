"""Fills, copies, gathers, scatters and views."""

from __future__ import annotations

from typing import Any

import numpy as np

from normdispatch.diagnostics.primitive_table.row import (
    Row,
    kernel,
    moving,
)
from normdispatch.dtypes import Array


def _filled(x: Array) -> Array:
    return np.full_like(x, 2.5)


def _repetition(name: str, op: str, argument: list[int]) -> Row:
    return moving(name, op, "m1n", lambda p, x: getattr(x, name)(argument), lambda x: x.repeat(3, 1))


def _with(x: Array, index: Any, values: Array) -> Array:
    result = x.copy()
    result[index] = values
    return result


def _added_at(x: Array, index: Array, values: Array) -> Array:
    result = x.copy()
    np.add.at(result, index[:, 0], values)
    return result


_FILLS = (
    Row("full", "fill_constant", "mn", lambda p, x: p.full(x.shape, 2.5, x.dtype), _filled),
    Row("full_like", "fill_any_like", "mn", lambda p, x: p.full_like(x, 2.5), _filled),
    Row("fill_", "fill_any", "mn", lambda p, x: x.fill_(2.5), _filled),
    Row(
        "arange",
        "range,arange_tensor",
        "mn",
        lambda p, x: p.arange(x.shape[0] * x.shape[1], dtype="int64"),
        lambda x: np.arange(x.size),
    ),
    Row(
        "one_hot",
        "one_hot_v2",
        "m:order",
        lambda p, ids: p.nn.functional.one_hot(ids, len(ids)),
        lambda ids: np.eye(len(ids))[ids],
    ),
)

_COPIES = (
    Row("assign", "assign", "mn", lambda p, x: x.clone(), np.copy),
    moving("concat", "concat", "mk mn", lambda p, a, b: p.concat([a, b], -1), lambda a, b: np.concatenate([a, b], -1)),
    moving("stack", "stack", "mn mn", lambda p, a, b: p.stack([a, b]), lambda a, b: np.stack([a, b])),
    _repetition("expand", "expand_v2", [-1, 3, -1]),
    _repetition("tile", "tile", [1, 3, 1]),
    Row("flip", "flip", "mn", lambda p, x: p.flip(x, [1]), np.fliplr),
    moving("roll", "roll", "mn", lambda p, x: p.roll(x, 2, 1), lambda x: np.roll(x, 2, 1)),
)

_GATHERS = (
    moving(
        "embedding",
        "lookup_table_v2",
        "mn bh:index",
        lambda p, table, ids: p.nn.functional.embedding(ids, table),
        lambda table, ids: table[ids],
    ),
    moving("gather", "gather", "mn m:index", lambda p, x, ids: p.gather(x, ids), lambda x, ids: x[ids]),
    moving(
        "gather_nd", "gather_nd", "mn bh1:index", lambda p, x, ids: p.gather_nd(x, ids), lambda x, ids: x[ids[..., 0]]
    ),
    # Its gradient is left out, because Paddle's own fallback for it crashes where the host cannot read the device.
    Row(
        "index_select",
        "index_select",
        "nm m:index",
        lambda p, x, ids: p.index_select(x, ids, 1),
        lambda x, ids: x[:, ids],
    ),
    moving(
        "take_along_axis",
        "take_along_axis",
        "mn mn:index",
        lambda p, x, ids: kernel(p, "take_along_axis", x, ids, 0),
        lambda x, ids: np.take_along_axis(x, ids, 0),
    ),
    moving(
        "masked_select",
        "masked_select",
        "mn mn:bool",
        lambda p, x, keep: p.masked_select(x, keep),
        lambda x, keep: x[keep],
    ),
)

_SCATTERS = (
    moving("scatter", "scatter", "mn k:order kn", lambda p, x, ids, rows: p.scatter(x, ids, rows), _with),
    Row(
        "scatter_nd_add",
        "scatter_nd_add",
        "mn m1:index mn",
        lambda p, x, ids, rows: p.scatter_nd_add(x, ids, rows),
        _added_at,
        lambda g, y, x, ids, rows: (g, g[ids[:, 0]]),
    ),
    moving("index_put", "index_put", "mn k:order kn", lambda p, x, ids, rows: p.index_put(x, (ids,), rows), _with),
    Row(
        "set_value",
        "set_value",
        "mn",
        lambda p, x: kernel(p, "set_value", x, [1], [3], [1], [0], [], [], [1], [2.5]),
        lambda x: _with(x, np.s_[1:3], np.array(2.5)),
    ),
)

_VIEWS = (
    Row("contiguous", "transpose2", "mn", lambda p, x: x.transpose([1, 0]).contiguous(), np.transpose),
    moving("transpose", "transpose2", "bmn", lambda p, x: x.transpose([0, 2, 1]), lambda x: x.swapaxes(1, 2)),
    moving("reshape", "reshape", "mn", lambda p, x: x.reshape([-1]), np.ravel),
    moving("flatten", "flatten_contiguous_range", "bmn", lambda p, x: x.flatten(1), lambda x: x.reshape(len(x), -1)),
    moving("unsqueeze", "unsqueeze2", "mn", lambda p, x: x.unsqueeze(0), lambda x: x[None]),
    Row("squeeze", "squeeze2", "1mn", lambda p, x: x.squeeze(0), lambda x: x[0]),
    Row("unbind", "unbind", "bmn", lambda p, x: x.unbind()[1], lambda x: x[1]),
    Row("split", "split", "mn", lambda p, x: tuple(p.split(x, [2, -1], 1)), lambda x: (x[:, :2], x[:, 2:])),
    moving("slice", "slice", "bmn", lambda p, x: x[..., 2:], lambda x: x[..., 2:]),
)

ROWS = (*_FILLS, *_COPIES, *_GATHERS, *_SCATTERS, *(row._replace(is_strided=True) for row in _VIEWS))
