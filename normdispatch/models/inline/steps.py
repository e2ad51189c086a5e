"""Record the steps of attention on a deferred product, and run `nd.attention` when they are complete.

Each function in `STEPS` has the arguments of the Paddle op that it stands for. It returns a tensor, a `Step` for a
result that stays deferred, or None to let that op run.
"""

import functools
import math
import numbers
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from normdispatch._paddle.devices import draw_seed, is_grad_enabled
from normdispatch._paddle.tensors import transpose
from normdispatch.dtypes import FLOATS, dtype_name
from normdispatch.models.inline.deferred import Deferred, evaluate
from normdispatch.models.inline.products import (
    as_auto_cast_would,
    batch_and_heads,
    broadcast,
    guarded_product,
    is_plain,
    on_one_device,
    with_batch,
)
from normdispatch.ops.attention.op import seeded_attention

_SWAP_HEADS_AND_SEQUENCE = [0, 2, 1, 3]
_EQUATION = re.compile(r"([a-zA-Z]+),([a-zA-Z]+)->([a-zA-Z]+)")


@dataclass(eq=False)
class Scores:
    """`query @ key * scale + masks`, and what followed. Each mask has the batch axes that the scores had then."""

    query: Tensor
    key: Tensor
    transpose_key: bool
    batch: list[int]
    scale: float = 1.0
    masks: tuple[tuple[Tensor, list[int]], ...] = ()
    is_normalised: bool = False
    dropout: float = 0.0
    seed: Tensor | None = None
    values: list[Deferred] = field(default_factory=list)  # These are all the deferred tensors that led here.


class Step(NamedTuple):
    scores: Scores
    shape: list[int]
    dtype: Any


def _scores(x: object, is_normalised: bool | None = None) -> Scores | None:
    """Return the state of `x`, if it is still deferred and has or has not been through the softmax."""
    if type(x) is not Deferred or x.state is None or x.tracks_gradient != is_grad_enabled():
        return None
    scores: Scores = x.state
    return scores if is_normalised in (None, scores.is_normalised) else None


def _next(x: Deferred, **changes: Any) -> Step:
    return Step(replace(x.state, values=list(x.state.values), **changes), x.shape, x.dtype)


def defer(step: Step, compute: Callable[[], Tensor], reads: tuple[object, ...]) -> Deferred:
    deferred = Deferred(step.scores, step.shape, step.dtype, compute, reads)
    step.scores.values.append(deferred)
    return deferred


def _matmul(x: Any, y: Any, transpose_x: bool = False, transpose_y: bool = False) -> Tensor | Deferred | None:
    y = evaluate(y)
    if not is_plain(y) or y.ndim < 3:
        return None
    y = as_auto_cast_would(y)
    is_weights = _scores(x, is_normalised=True) and not transpose_x
    if is_weights and (output := _attend(x, y, transpose_y)) is not None:
        return output
    x = evaluate(x)
    if not is_plain(x) or x.ndim < 3:
        return None
    x, y = on_one_device(as_auto_cast_would(_last_two_swapped(x) if transpose_x else x), y)
    (*x_batch, rows, inner), (*y_batch, y_rows, y_columns) = x.shape, y.shape
    y_inner, columns = (y_columns, y_rows) if transpose_y else (y_rows, y_columns)
    batch = broadcast(x_batch, y_batch)
    if batch is None or inner != y_inner or x.dtype != y.dtype:
        return None
    step = Step(Scores(x, y, bool(transpose_y), batch), [*batch, rows, columns], x.dtype)
    return defer(step, functools.partial(guarded_product, x, y, bool(transpose_y), batch), (x, y))


def _last_two_swapped(tensor: Tensor) -> Tensor:
    return transpose(tensor, [*range(tensor.ndim - 2), tensor.ndim - 1, tensor.ndim - 2])


def _bmm(x: Any, y: Any) -> Tensor | Deferred | None:
    return _matmul(x, y) if len(getattr(x, "shape", ())) == len(getattr(y, "shape", ())) == 3 else None


def _einsum(equation: Any, x: Any, y: Any) -> Tensor | Deferred | None:
    """This takes the equations that are one batched product, between transposes."""
    match = _EQUATION.fullmatch(equation.replace(" ", "")) if isinstance(equation, str) else None
    if match is None or any(len(set(term)) != len(term) for term in match.groups()):
        return None
    left, right, result = match.groups()
    batch = "".join(it for it in result if it in left and it in right)
    rows, inner, columns = set(left) - set(right), set(left) & set(right) - set(result), set(right) - set(left)
    ranks = [len(getattr(it, "shape", ())) for it in (x, y)]
    if not batch or {len(rows), len(inner), len(columns)} != {1} or ranks != [len(left), len(right)]:
        return None
    (row,), (summed,), (column,) = rows, inner, columns
    if set(result) != {*batch, row, column}:
        return None
    product = _matmul(_ordered(x, left, batch + row + summed), _ordered(y, right, batch + summed + column))
    return None if product is None else _ordered(product, batch + row + column, result)


def _ordered(tensor: Any, axes: str, wanted: str) -> Any:
    return tensor if axes == wanted else paddle.transpose(evaluate(tensor), [axes.index(it) for it in wanted])


def _attend(weights: Deferred, value: Tensor, transpose_value: bool) -> Tensor | None:
    scores: Scores = weights.state
    value = _last_two_swapped(value) if transpose_value else value
    (*batch, _, keys), (*value_batch, value_keys, _) = weights.shape, value.shape
    if keys != value_keys or broadcast(batch, value_batch) != batch:
        return None
    for deferred in scores.values:
        deferred.check_inputs()
    # The masks' own batch axes are used, so that the masks need not be expanded.
    pair = batch_and_heads(scores.masks[-1][1] if scores.masks else scores.batch)
    query = transpose(with_batch(scores.query, scores.batch, pair), _SWAP_HEADS_AND_SEQUENCE)
    key_axes = _SWAP_HEADS_AND_SEQUENCE if scores.transpose_key else [0, 3, 1, 2]
    key = transpose(with_batch(scores.key, scores.batch, pair), key_axes)
    value = transpose(with_batch(value, batch, pair), _SWAP_HEADS_AND_SEQUENCE)
    query, key, value, mask, seed = on_one_device(query, key, value, _mask(scores, pair), scores.seed)
    options: dict[str, Any] = {"mask": mask, "scale": scores.scale}
    options |= {"dropout": scores.dropout, "seed": seed} if scores.dropout else {}
    run = functools.partial(seeded_attention, query, key, value, **options)

    call = weights.layer_call
    output, applied = run(return_weights=True) if call.wants_weights else (run(), None)

    @functools.cache
    def applied_weights() -> Tensor:
        call.read_weights_late |= applied is None
        return run(return_weights=True)[1] if applied is None else applied

    def weights_like(shape: list[int], dtype: Any) -> Tensor:
        found = applied_weights()
        found = found if found.shape == shape else found.reshape(shape)
        return found if found.dtype == dtype else found.astype(dtype)

    # The layer may still return its weights, which must then be those that were applied.
    for deferred in scores.values:
        deferred.is_used = True
        if deferred.state is scores:
            deferred.compute = functools.partial(weights_like, deferred.shape, deferred.dtype)
    output = with_batch(transpose(output, _SWAP_HEADS_AND_SEQUENCE), pair, batch)
    return output if output.dtype == value.dtype else output.astype(value.dtype)


def _mask(scores: Scores, pair: list[int]) -> Tensor | None:
    total = None
    for mask, batch in scores.masks:
        if mask.ndim != len(batch) + 2:
            mask = mask.reshape([*[1] * (len(batch) + 2 - mask.ndim), *mask.shape])
        if batch != pair:
            is_shared = math.prod(mask.shape[:-2]) == 1
            mask = mask.reshape([1, 1, *mask.shape[-2:]]) if is_shared else with_batch(mask, batch, pair)
        total = mask if total is None else total.astype(mask.dtype) + mask
    return total


def _scale(x: Any, scale: Any = 1.0) -> Step | None:
    scores = _scores(x, is_normalised=False)
    if scores is None or not isinstance(scale, numbers.Real) or not 1e-30 < abs(float(scale) * scores.scale) < 1e30:
        return None
    masks = scores.masks if scale == 1 else tuple((mask * scale, batch) for mask, batch in scores.masks)
    return _next(x, scale=scores.scale * float(scale), masks=masks)


def _multiply(x: Any, y: Any) -> Step | None:
    return _scale(x, y) or _scale(y, x)


def _divide(x: Any, y: Any) -> Step | None:
    return _scale(x, 1 / float(y)) if isinstance(y, numbers.Real) and y else None


def _add(x: Any, y: Any) -> Step | None:
    if (scores := _scores(x, is_normalised=False)) is None:
        return _add(y, x) if _scores(y, is_normalised=False) else None
    mask, shape = evaluate(y), x.shape
    if x.state is None or not is_plain(mask) or broadcast(shape, mask.shape) != shape:
        return None
    # The sum has the wider dtype. A later mask is at least as wide as an earlier one, so none is narrowed.
    dtype = x.dtype if x.dtype == mask.dtype else _wider(x.dtype, mask.dtype)
    widest = functools.reduce(_wider, (it.dtype for it, _ in scores.masks), mask.dtype)
    mask = mask if mask.dtype == widest else mask.astype(widest)
    return _next(x, masks=(*scores.masks, (mask, shape[:-2])))._replace(dtype=dtype)


def _wider(a: Any, b: Any) -> Any:
    return a if a == b else paddle.float64 if paddle.float64 in (a, b) else paddle.float32


def _cast(x: Any, dtype: Any) -> Step | Deferred | None:
    if (scores := _scores(x)) is None or (name := _float_name(dtype)) is None:
        return None
    return Step(scores, x.shape, getattr(paddle, name))


def _float_name(dtype: Any) -> str | None:
    name = dtype if isinstance(dtype, str) else dtype_name(dtype) if isinstance(dtype, type(paddle.float32)) else None
    return name if name in FLOATS else None


def _reshape(x: Any, shape: Any) -> Step | None:
    """Only the batch axes may change."""
    scores = _scores(x)
    if scores is None or not isinstance(shape, list | tuple) or not all(type(it) is int and it for it in shape):
        return None
    size, known = math.prod(x.shape), math.prod(it for it in shape if it != -1)
    shape = [size // known if it == -1 else it for it in shape]
    is_same = len(shape) > 2 and shape[-2:] == x.shape[-2:] and math.prod(shape) == size and min(shape) > 0
    return Step(scores, shape, x.dtype) if is_same else None


def _softmax(x: Any, axis: Any = -1, dtype: Any = None) -> Step | None:
    if not _scores(x, is_normalised=False) or type(axis) is not int or axis not in (-1, len(x.shape) - 1):
        return None
    if dtype is None:
        return _next(x, is_normalised=True)
    name = _float_name(dtype)
    return None if name is None else _next(x, is_normalised=True)._replace(dtype=getattr(paddle, name))


def _dropout(x: Any, p: Any = 0.5, axis: Any = None, training: Any = True, mode: Any = "upscale_in_train") -> Any:
    scores = _scores(x, is_normalised=True)
    if scores is None or not isinstance(p, numbers.Real) or mode != "upscale_in_train":
        return None
    if not (training and p):
        return x
    if axis is not None or scores.dropout or not 0 < float(p) <= 1:
        return None
    # The seed is drawn now, since tensor parallel code changes the generator just around its dropout.
    return _next(x, dropout=float(p), seed=draw_seed(scores.query.place))


STEPS: dict[str, Callable[..., Any]] = {
    "matmul": _matmul,
    "mm": _matmul,
    "bmm": _bmm,
    "einsum": _einsum,
    "scale": _scale,
    "multiply": _multiply,
    "divide": _divide,
    "add": _add,
    "astype": _cast,
    "cast": _cast,
    "reshape": _reshape,
    "softmax": _softmax,
    "dropout": _dropout,
}
