"""Record the steps of attention on a deferred product, and run `nd.attention` when they are complete.

Each function in `STEPS` has the arguments of the Paddle op that it stands for. It returns a tensor, a `Step` for a
result that stays deferred, or None to let that op run.
"""

import functools
import math
import numbers
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from normdispatch._paddle.devices import draw_seed, is_grad_enabled
from normdispatch._paddle.tensors import made_contiguous, transpose
from normdispatch.dtypes import FLOATS, dtype_name
from normdispatch.models.inline.deferred import Deferred, current, evaluate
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
# Evaluating a step recurses through those before it, so a loop of steps has to end somewhere.
_MAX_STEPS = 16
_EQUATION = re.compile(r"([a-zA-Z]+),([a-zA-Z]+)->([a-zA-Z]+)")


class Scores(NamedTuple):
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


class Output(NamedTuple):
    """The fused op's result, as [batch, queries, heads, dim]. The layer expects the heads before the queries."""

    tensor: Tensor


class Step(NamedTuple):
    after: Deferred
    scores: Scores
    shape: list[int]
    dtype: Any


def _state(x: object) -> Scores | Output | None:
    is_open = type(x) is Deferred and x.steps < _MAX_STEPS and x.tracks_gradient == is_grad_enabled()
    return x.state if is_open else None  # type: ignore[attr-defined]


def _scores(x: object, is_normalised: bool | None = None) -> Scores | None:
    """Return the state of `x`, if it is still deferred and has or has not been through the softmax."""
    state = _state(x)
    return state if type(state) is Scores and is_normalised in (None, state.is_normalised) else None


def _next(x: Deferred, **changes: Any) -> Step:
    return Step(x, x.state._replace(**changes), x.sizes, x.dtype)


def defer(step: Step, compute: Callable[[], Tensor], reads: tuple[object, ...]) -> Deferred:
    return Deferred(step.scores, step.shape, step.dtype, compute, reads, step.after)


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
    compute = functools.partial(guarded_product, x, y, bool(transpose_y), batch)
    if current.call:
        current.call.most_rows = max(current.call.most_rows, rows)
    if not (current.call and current.call.defers):
        return compute()
    return Deferred(Scores(x, y, bool(transpose_y), batch), [*batch, rows, columns], x.dtype, compute, (x, y))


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
    if axes == wanted:
        return tensor
    perm = [axes.index(it) for it in wanted]
    output = _transpose(tensor, perm)
    return paddle.transpose(evaluate(tensor), perm) if output is None else output


def _transpose(x: Any, perm: Any) -> Tensor | None:
    """Nearly every layer moves the heads back to where the fused op has left them."""
    state = _state(x)
    is_back = type(state) is Output and isinstance(perm, list | tuple) and list(perm) == _SWAP_HEADS_AND_SEQUENCE
    return state.tensor if is_back else None  # type: ignore[union-attr]


def _attend(weights: Deferred, value: Tensor, transpose_value: bool) -> Tensor | Deferred | None:
    scores: Scores = weights.state
    value = _last_two_swapped(value) if transpose_value else value
    (*batch, queries, keys), (*value_batch, value_keys, dim) = weights.sizes, value.shape
    steps = list(weights.with_ancestors())
    # A step that the layer has read is in its graph, and the output's gradient must pass through it.
    if keys != value_keys or broadcast(batch, value_batch) != batch or any(it.state is None for it in steps):
        return None
    for step in steps:
        step.check_inputs()
    # The masks' own batch axes are used, so that the masks need not be expanded.
    pair = batch_and_heads(scores.masks[-1][1] if scores.masks else scores.batch)
    query = transpose(with_batch(scores.query, scores.batch, pair), _SWAP_HEADS_AND_SEQUENCE)
    key_axes = _SWAP_HEADS_AND_SEQUENCE if scores.transpose_key else [0, 3, 1, 2]
    key = transpose(with_batch(scores.key, scores.batch, pair), key_axes)
    value = transpose(with_batch(value, batch, pair), _SWAP_HEADS_AND_SEQUENCE)
    query, key, value, mask, seed = on_one_device(query, key, value, _mask(scores, pair), scores.seed)
    if mask is not None and is_grad_enabled() and len(scores.masks) == 1:
        mask = mask.clone()  # The backward pass reads it, and the caller may reuse its own before then.
    options: dict[str, Any] = {"mask": mask, "scale": scores.scale}
    options |= {"dropout": scores.dropout, "seed": seed} if scores.dropout else {}
    run = functools.partial(seeded_attention, query, key, value, **options)

    call = weights.layer_call
    output, applied = run(return_weights=True) if call.wants_weights else (run(), None)

    def weights_like(shape: list[int], dtype: Any) -> Tensor:
        nonlocal applied
        if applied is None:
            call.read_weights_late, applied = True, run(return_weights=True)[1]
        found = applied if applied.shape == shape else applied.reshape(shape)
        return found if found.dtype == dtype else found.astype(dtype)

    # The layer may still return its weights, which must then be those that were applied.
    for step in steps:
        step.is_used = True
        if step.state is scores:
            step.replace_computation(functools.partial(weights_like, step.sizes, step.dtype))
    output = output if output.dtype == value.dtype else output.astype(value.dtype)
    compute = functools.partial(_with_heads_first, output, pair, batch)
    return Deferred(Output(output), [*batch, queries, dim], output.dtype, compute) if pair == batch else compute()


def _with_heads_first(output: Tensor, pair: list[int], batch: list[int]) -> Tensor:
    """The result is contiguous, as a product is. It is a copy if the backward pass will read `output`."""
    swapped = transpose(output, _SWAP_HEADS_AND_SEQUENCE)
    if not swapped.is_contiguous():
        swapped = made_contiguous(swapped)
    elif not output.stop_gradient:
        swapped = swapped.clone()
    return with_batch(swapped, pair, batch)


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
    mask, shape = evaluate(y), x.sizes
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
    return Step(x, scores, x.sizes, getattr(paddle, name))


def _float_name(dtype: Any) -> str | None:
    name = dtype if isinstance(dtype, str) else dtype_name(dtype) if isinstance(dtype, type(paddle.float32)) else None
    return name if name in FLOATS else None


def _reshape(x: Any, shape: Any) -> Step | None:
    """Only the batch axes may change."""
    scores = _scores(x)
    if scores is None or not isinstance(shape, list | tuple) or not all(type(it) is int and it for it in shape):
        return None
    size, known = math.prod(x.sizes), math.prod(it for it in shape if it != -1)
    shape = [size // known if it == -1 else it for it in shape]
    is_same = len(shape) > 2 and shape[-2:] == x.sizes[-2:] and math.prod(shape) == size and min(shape) > 0
    return Step(x, scores, shape, x.dtype) if is_same else None


def _softmax(x: Any, axis: Any, dtype: Any = None) -> Step | None:
    """The axis has no default here, because Paddle's several softmaxes differ in theirs."""
    if not _scores(x, is_normalised=False) or type(axis) is not int or axis not in (-1, len(x.sizes) - 1):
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
    "transpose": _transpose,
    "softmax": _softmax,
    "dropout": _dropout,
}
