"""Record the steps of attention on a deferred product, and run `nd.attention` when they are complete.

Each function has the arguments of the Paddle op that it stands for. It returns a tensor, a `Step` for a result that
stays deferred, or NotImplemented to let that op run.
"""

import functools
import math
import numbers
import re
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from normdispatch._paddle.devices import draw_seed, is_grad_enabled
from normdispatch._paddle.tensors import promote, transpose
from normdispatch.dtypes import FLOATS, dtype_name
from normdispatch.models.attention.fused import SWAP_HEADS_AND_SEQUENCE, Output, Repeated, attend, grouped
from normdispatch.models.attention.products import (
    as_auto_cast_would,
    batch_and_heads,
    broadcast,
    copy_of,
    guarded_product,
    is_plain,
    on_one_device,
    with_batch,
)
from normdispatch.models.deferred import Deferred, Step, computed, current, evaluate, state_of
from normdispatch.models.substitution import Function, Substitution

_EQUATION = re.compile(r"([a-zA-Z]+),([a-zA-Z]+)->([a-zA-Z]+)")
_ALIASES = {"input": "x", "other": "y", "mat2": "y", "dim": "axis"}


class Scores(NamedTuple):
    """`query @ key * scale + masks`, and what followed. Each mask has the batch axes that the scores had then."""

    query: Tensor
    key: Tensor | Deferred
    transpose_key: bool
    batch: list[int]
    scale: float = 1.0
    masks: tuple[tuple[Tensor, list[int]], ...] = ()
    is_normalised: bool = False
    dropout: float = 0.0
    seed: Tensor | None = None


def _scores(x: object, is_normalised: bool | None = None) -> Scores | None:
    """Return the state of `x`, if it is still deferred and has or has not been through the softmax."""
    state = state_of(x)
    return state if type(state) is Scores and is_normalised in (None, state.is_normalised) else None


def _next(x: Deferred, **changes: Any) -> Step:
    return Step(x.state._replace(**changes), x.sizes, x.dtype)


def _operand(value: Any) -> Any:
    """Return it as a batched product takes it, or None. Repeated heads stay deferred."""
    if type(state := state_of(value)) is Repeated and as_auto_cast_would(state.tensor) is state.tensor:
        return value
    return as_auto_cast_would(value) if is_plain(value := evaluate(value)) and value.ndim > 2 else None


def _matmul(x: Any, y: Any, transpose_x: bool = False, transpose_y: bool = False) -> Any:
    if (y := _operand(y)) is None:
        return NotImplemented
    is_weights = _scores(x, is_normalised=True) and not transpose_x
    if is_weights and (output := _attend(x, y, transpose_y)) is not None:
        return output
    if (x := _operand(evaluate(x))) is None:
        return NotImplemented
    x = _last_two_swapped(x) if transpose_x else x
    (*x_batch, rows, inner), (*y_batch, y_rows, y_columns) = x.shape, y.shape
    y_inner, columns = (y_columns, y_rows) if transpose_y else (y_rows, y_columns)
    batch = broadcast(x_batch, y_batch)
    if batch is None or inner != y_inner or x.dtype != y.dtype:
        return NotImplemented
    current.most_rows = max(current.most_rows, rows)

    def compute() -> Tensor:
        left, right = on_one_device(x, evaluate(y))
        return guarded_product(left, right, bool(transpose_y), batch)

    return Step(Scores(x, y, bool(transpose_y), batch), [*batch, rows, columns], x.dtype, compute)


def _last_two_swapped(tensor: Tensor) -> Tensor:
    return transpose(tensor, [*range(tensor.ndim - 2), tensor.ndim - 1, tensor.ndim - 2])


def _bmm(x: Any, y: Any) -> Any:
    return _matmul(x, y) if getattr(x, "ndim", 0) == getattr(y, "ndim", 0) == 3 else NotImplemented


def _einsum(equation: Any, x: Any, y: Any) -> Any:
    """This takes the equations that are one batched product, between transposes."""
    match = _EQUATION.fullmatch(equation.replace(" ", "")) if isinstance(equation, str) else None
    if match is None or any(len(set(term)) != len(term) for term in match.groups()):
        return NotImplemented
    left, right, result = match.groups()
    batch = "".join(it for it in result if it in left and it in right)
    rows, inner, columns = set(left) - set(right), set(left) & set(right) - set(result), set(right) - set(left)
    ranks = [getattr(it, "ndim", 0) for it in (x, y)]
    if not batch or {len(rows), len(inner), len(columns)} != {1} or ranks != [len(left), len(right)]:
        return NotImplemented
    (row,), (summed,), (column,) = rows, inner, columns
    if set(result) != {*batch, row, column}:
        return NotImplemented
    if is_grad_enabled():  # Paddle's einsum lets its operands change before backward.
        x, y = (copy_of(it) if is_plain(it) else it for it in (x, y))
    product = _matmul(_ordered(x, left, batch + row + summed), _ordered(y, right, batch + summed + column))
    if product is NotImplemented or result == batch + row + column:
        return product
    if type(getattr(product, "state", None)) is Output and result == batch[0] + row + batch[1] + column:
        return Output(product.state.tensor, False).step()
    return _ordered(computed(product), batch + row + column, result)


def _ordered(tensor: Any, axes: str, wanted: str) -> Any:
    return tensor if axes == wanted else paddle.transpose(evaluate(tensor), [axes.index(it) for it in wanted])


def _transpose(x: Any, perm: Any, second: Any = None) -> Any:
    """Nearly every layer moves the heads back to where the fused op has left them."""
    if type(second) is type(perm) is int and -4 <= min(perm, second) <= max(perm, second) < 4:
        first, perm = perm, [0, 1, 2, 3]
        perm[first], perm[second] = perm[second], perm[first]
    state, perm = state_of(x), list(perm) if isinstance(perm, list | tuple) else []
    if type(state) is Output and perm == SWAP_HEADS_AND_SEQUENCE:
        return Output(state.tensor, not state.has_heads_first).step()
    if type(state) is Repeated and sorted(perm) == [0, 1, 2, 3]:
        return Repeated(transpose(state.tensor, perm), perm.index(state.axis), state.repeats).step()
    return NotImplemented


def _merged(stock: Function, x: Any, *arguments: Any, **keywords: Any) -> Any:
    """This is for the ops that make their input contiguous, as the fused op's result is already."""
    state = state_of(x)
    is_merged = (
        type(state) is Output and not state.has_heads_first and not any(type(it) is Deferred for it in arguments)
    )
    return stock(state.tensor, *arguments, **keywords) if is_merged else NotImplemented


def _attend(weights: Deferred, value: Any, transpose_value: bool) -> Step | Tensor | None:
    scores: Scores = weights.state
    value = _last_two_swapped(evaluate(value)) if transpose_value else value
    (*batch, _, keys), (*value_batch, value_keys, _) = weights.shape, value.shape
    if keys != value_keys or broadcast(batch, value_batch) != batch:
        return None
    # The masks' own batch axes are used, so that the masks need not be expanded.
    pair = batch_and_heads(scores.masks[-1][1] if scores.masks else scores.batch)
    if pair == batch == scores.batch == value_batch == scores.key.shape[:-2]:
        key, value = grouped(scores.key, value, axis=1)
    else:
        key, value = with_batch(evaluate(scores.key), scores.batch, pair), with_batch(evaluate(value), batch, pair)
    query = transpose(with_batch(scores.query, scores.batch, pair), SWAP_HEADS_AND_SEQUENCE)
    key = transpose(key, SWAP_HEADS_AND_SEQUENCE if scores.transpose_key else [0, 3, 1, 2])
    options = {"dropout": scores.dropout, "seed": on_one_device(query, key, scores.seed)[2]} if scores.dropout else {}
    output = attend(
        query, key, transpose(value, SWAP_HEADS_AND_SEQUENCE), _mask(scores, pair), scale=scores.scale, **options
    )
    result = Output(output if output.dtype == value.dtype else output.astype(value.dtype), has_heads_first=True)
    return result.step() if pair == batch else with_batch(result.as_in_stock(), pair, batch)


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


def _scale(x: Any, scale: Any = 1.0) -> Any:
    scores = _scores(x, is_normalised=False)
    if scores is None or not isinstance(scale, numbers.Real) or not 1e-30 < abs(float(scale) * scores.scale) < 1e30:
        return NotImplemented
    masks = scores.masks if scale == 1 else tuple((mask * scale, batch) for mask, batch in scores.masks)
    return _next(x, scale=scores.scale * float(scale), masks=masks)


def _multiply(x: Any, y: Any) -> Any:
    return _scale(x, y) if type(x) is Deferred else _scale(y, x)


def _divide(x: Any, y: Any) -> Any:
    return _scale(x, 1 / float(y)) if isinstance(y, numbers.Real) and y else NotImplemented


def _add(x: Any, y: Any) -> Any:
    if (scores := _scores(x, is_normalised=False)) is None:
        return _add(y, x) if _scores(y, is_normalised=False) else NotImplemented
    mask, shape = evaluate(y), x.sizes
    if not is_plain(mask) or broadcast(shape, mask.shape) != shape:
        return NotImplemented
    # The sum has the wider dtype. A later mask is at least as wide as an earlier one, so none is narrowed.
    dtype = promote(x.dtype, mask.dtype)
    widest = functools.reduce(promote, (it.dtype for it, _ in scores.masks), mask.dtype)
    mask = mask if mask.dtype == widest else mask.astype(widest)
    return _next(x, masks=(*scores.masks, (mask, shape[:-2])))._replace(dtype=dtype)


def _cast(x: Any, dtype: Any) -> Any:
    if (scores := _scores(x)) is None or (name := _float_name(dtype)) is None:
        return NotImplemented
    return Step(scores, x.sizes, getattr(paddle, name))


def _float_name(dtype: Any) -> str | None:
    name = dtype if isinstance(dtype, str) else dtype_name(dtype) if isinstance(dtype, type(paddle.float32)) else None
    return name if name in FLOATS else None


def _reshape(stock: Function, x: Any, shape: Any) -> Any:
    """Only the batch axes of the scores may change."""
    scores = _scores(x)
    if scores is None or not isinstance(shape, list | tuple) or not all(type(it) is int and it for it in shape):
        return _merged(stock, x, shape)
    size, known = math.prod(x.sizes), math.prod(it for it in shape if it != -1)
    shape = [size // known if it == -1 else it for it in shape]
    is_same = len(shape) > 2 and shape[-2:] == x.sizes[-2:] and math.prod(shape) == size and min(shape) > 0
    return Step(scores, shape, x.dtype) if is_same else NotImplemented


def _softmax(stock: Function, x: Any, axis: Any = None, dtype: Any = None) -> Any:
    """Paddle's several softmaxes differ in their default axis."""
    axis = -1 if axis is None and stock is paddle.nn.functional.softmax else axis
    if not _scores(x, is_normalised=False) or type(axis) is not int or axis not in (-1, len(x.sizes) - 1):
        return NotImplemented
    step = _next(x, is_normalised=True)
    if dtype is None:
        return step
    return step._replace(dtype=getattr(paddle, name)) if (name := _float_name(dtype)) else NotImplemented


def _dropout(
    x: Any,
    p: Any = 0.5,
    axis: Any = None,
    training: Any = True,
    *,
    inplace: Any = False,
    mode: Any = "upscale_in_train",
) -> Any:
    scores = _scores(x, is_normalised=True)
    if scores is None or not isinstance(p, numbers.Real) or mode != "upscale_in_train":
        return NotImplemented
    if not (training and p):
        return _next(x)
    # One query may run the stock code in recompute's first pass, whose draws the second pass must repeat.
    if axis is not None or scores.dropout or x.sizes[-2] == 1 or not 0 < float(p) <= 1:
        return NotImplemented
    # The seed is drawn now, since tensor parallel code changes the generator just around its dropout.
    return _next(x, dropout=float(p), seed=draw_seed(scores.query.place))


def _substitution(name: str, function: Function, **options: Any) -> Substitution:
    def renamed(*arguments: Any, **keywords: Any) -> Any:
        return function(*arguments, **{_ALIASES.get(key, key): it for key, it in keywords.items() if key != "name"})

    return Substitution(f"paddle.{name}", renamed, **options)


def _at_once(function: Function) -> Function:
    return lambda *arguments, **keywords: computed(function(*arguments, **keywords))


_PRODUCTS: dict[str, Function] = {"matmul": _matmul, "mm": _matmul, "bmm": _bmm, "einsum": _einsum}
_STEPS: dict[str, Function] = {
    "scale": _scale,
    "multiply": _multiply,
    "divide": _divide,
    "add": _add,
    "astype": _cast,
    "cast": _cast,
    "transpose": _transpose,
    "dropout": _dropout,
}
_STEPS_WITH_STOCK: dict[str, Function] = {
    "reshape": _reshape,
    "flatten": _merged,
    "contiguous": _merged,
    "softmax": _softmax,
}

GUARDED_PRODUCTS = tuple(_substitution(name, _at_once(it)) for name, it in _PRODUCTS.items())
STEPS = (
    *(_substitution(name, it) for name, it in _PRODUCTS.items()),
    *(_substitution(name, it, is_a_step=True) for name, it in _STEPS.items()),
    *(_substitution(name, it, is_a_step=True, takes_stock=True) for name, it in _STEPS_WITH_STOCK.items()),
)
