"""The two mask ops: their public functions, their checks, and their forms in stock Paddle ops."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import paddle
from paddle import Tensor

from normdispatch._paddle.tensors import Tensors, tensor_dtype, to_array
from normdispatch._paddle.tracing import hidden_from_tracers, not_rewritten
from normdispatch.autograd.copies import distinct_copy
from normdispatch.dispatch.arguments import check_tensor, is_symbolic
from normdispatch.dispatch.contract import Call, TensorSpec
from normdispatch.dispatch.op import Backward, Description, size_bucket
from normdispatch.dispatch.plan import dispatch
from normdispatch.dtypes import FLOATS, LARGEST, compute_dtype, widen
from normdispatch.ops.checks import broadcasts_to, check_floats, check_mask_dtype, finite_number, flag, same_shape
from normdispatch.ops.define import define
from normdispatch.ops.masks import reference
from normdispatch.ops.primitives import (
    blocked_sum,
    cast,
    constant,
    dtypes_of,
    non_zero,
    positions,
    reshape,
    select,
    sizes,
)


@not_rewritten
def mask_add(
    scores: Tensor, mask: Tensor | None = None, *, padding_mask: Tensor | None = None, causal: bool = False
) -> Tensor:
    """Mask attention scores of shape [..., queries, keys]. The result saturates from below, and is never -inf.

    A position that any mask deselects gets the dtype's lowest finite value, whatever was there.

    Args:
        mask: Of the scores' rank, and broadcasts. A bool or integer one keeps where it is non-zero. A float one is
            added, and may also be [queries, keys], unless it could be a tokenizer's.
        padding_mask: A tokenizer's [batch, keys], which keeps where it is non-zero in any dtype.
        causal: Each query sees only the keys up to its own. The last query sees the last key.
    """
    if getattr(mask, "ndim", 0) == 2:
        mask = _with_leading_axes(mask, scores)
    return dispatch(MASK_ADD, (scores, mask, padding_mask), (causal,))


@not_rewritten
def masked_softmax(
    scores: Tensor,
    mask: Tensor | None = None,
    *,
    padding_mask: Tensor | None = None,
    causal: bool = False,
    scale: float = 1.0,
) -> Tensor:
    """softmax(scores * scale + mask) over the keys, with the masks of `mask_add`.

    A position that is deselected or -inf gets exactly 0, and a row of only those is all zeros.
    """
    if getattr(mask, "ndim", 0) == 2:
        mask = _with_leading_axes(mask, scores)
    return dispatch(MASKED_SOFTMAX, (scores, mask, padding_mask), (causal, scale))


@hidden_from_tracers
def _with_leading_axes(mask: Any, scores: Any) -> Tensor:
    """A float [queries, keys] mask at the scores' rank. Any other is left for the op to judge."""
    check_tensor("scores", scores)
    check_tensor("mask", mask)
    if scores.ndim < 2 or tensor_dtype(mask) not in FLOATS:
        return mask
    if scores.ndim == 2:
        # A traced graph has no values to judge by, and at this rank an added mask has no other form.
        if not is_symbolic(mask) and broadcasts_to(mask.shape, scores.shape):
            _refuse_a_tokenizers_mask(mask, scores.shape, "mask[None] with scores[None]")
        return mask
    return matrix_at_rank(mask, scores.shape)


def matrix_at_rank(mask: Tensor, scores: Sequence[int]) -> Tensor:
    """A float mask at the scores' rank if it is [queries, keys], and otherwise as it is."""
    if not same_shape(mask.shape, scores[-2:]):
        return mask
    _refuse_a_tokenizers_mask(mask, scores, f"mask[{', '.join(['None'] * (len(scores) - 2))}]")
    return reshape(mask, [*[1] * (len(scores) - 2), *sizes(mask)])


def _refuse_a_tokenizers_mask(mask: Tensor, scores: Sequence[int], to_add: str) -> None:
    """Where its shape would suit `padding_mask` too, only the values tell the two apart. A trained one is a bias."""
    if 0 in scores:  # Empty scores give the same result under either meaning.
        return
    batch, keys = scores[0], scores[-1]
    may_be_batch = mask.shape[0] in (batch, 1) or -1 in (batch, mask.shape[0])  # A traced size may be any.
    if not may_be_batch or not same_shape(mask.shape[1:], [keys]) or not mask.stop_gradient:
        return
    if is_symbolic(mask):
        reason = "a traced graph cannot tell by its values"
    else:
        values = widen(to_array(mask))
        if not (values.max() == 1 and ((values == 0) | (values == 1)).all()):
            return
        reason = "it holds only zeros and ones"
    raise ValueError(
        f"a float mask of shape {list(mask.shape)} is ambiguous for scores with a batch of {batch}: it would be added "
        f"to them, but may be a tokenizer's [batch, keys] mask, and {reason}. Pass a tokenizer's mask as "
        f"padding_mask=. To add this one, pass {to_add}"
    )


def _describe(inputs: Mapping[str, TensorSpec], causal: Any, *scale: Any) -> Description:
    scores, mask = inputs["scores"], inputs.get("mask")
    check_floats({"scores": scores})
    if len(scores.shape) < 2:
        raise ValueError(f"scores must end in the axes [queries, keys], but has shape {list(scores.shape)}")
    check_masks(inputs, scores.shape)
    options: dict[str, Any] = {"causal": flag(causal, "causal"), "mask_grad": mask is not None and mask.needs_grad}
    if scale:
        options["scale"] = finite_number(scale[0], "scale", dtype=compute_dtype(scores.dtype, mask and mask.dtype))
    features = {
        "no_mask": mask is None,
        "select_mask": mask is not None and mask.dtype not in FLOATS,
        "mixed_dtypes": mask is not None and mask.dtype in FLOATS and mask.dtype != scores.dtype,
    }
    return Description({"y": TensorSpec(scores.shape, scores.dtype)}, options, features)


def check_masks(inputs: Mapping[str, TensorSpec], scores: tuple[int, ...]) -> None:
    if "mask" in inputs:
        _check_mask(inputs["mask"], scores)
    if "padding_mask" in inputs:
        _check_padding_mask(inputs["padding_mask"], scores)


def _check_mask(mask: TensorSpec, scores: tuple[int, ...]) -> None:
    check_mask_dtype("mask", mask.dtype)
    if len(mask.shape) != len(scores):
        leading = ", ".join(["None"] * (len(scores) - 2))
        raise ValueError(
            f"a {mask.dtype} mask of shape {list(mask.shape)} is ambiguous for scores of shape {list(scores)}. "
            "Pass a tokenizer's [batch, keys] mask as padding_mask=, or give the mask the scores' rank"
            + (f", as mask[{leading}] does for [queries, keys]" if leading else "")
        )
    if not broadcasts_to(mask.shape, scores):
        raise ValueError(f"mask of shape {list(mask.shape)} does not broadcast to scores of shape {list(scores)}")


def _check_padding_mask(mask: TensorSpec, scores: tuple[int, ...]) -> None:
    check_mask_dtype("padding_mask", mask.dtype)
    if not any(same_shape(mask.shape, (batch, scores[-1])) for batch in (scores[0], 1)):
        raise ValueError(
            f"padding_mask must be [batch, keys], which is {[scores[0], scores[-1]]} for scores of shape "
            f"{list(scores)}, not {list(mask.shape)}"
        )


def _call_class(call: Call) -> object:
    scores = call.inputs["scores"]
    keys = scores.shape[-1]
    # Kernels take other paths for each axis that broadcasts, and for keys that do not fill a vector.
    ones = [[size == 1 for size in spec.shape] for spec in call.inputs.values()]
    return call.options, ones, keys % 8, size_bucket(keys), size_bucket(scores.size)


def _mask_add(
    scores: Tensor,
    mask: Tensor | None,
    *,
    padding_mask: Tensor | None = None,
    causal: bool = False,
    mask_grad: bool = False,
) -> Tensor:
    """max(scores + mask, lowest) where kept, and the dtype's lowest finite value elsewhere."""
    dtype = tensor_dtype(scores)
    lowest = -LARGEST[dtype]
    total = _logits(scores, mask, 1.0)
    # The comparison is negated, so that a NaN is kept.
    keep = _keep(scores, mask, padding_mask, causal, paddle.logical_not(total < constant(lowest, total)))
    return cast(select(keep, total, lowest), dtype)


def _mask_add_backward(
    grad: Tensor,
    mask: Tensor | None,
    *,
    padding_mask: Tensor | None = None,
    causal: bool = False,
    mask_grad: bool = False,
) -> tuple[Tensor, Tensor | None]:
    kept = select(_keep(grad, mask, padding_mask, causal), cast(grad, compute_dtype(*dtypes_of(grad, mask))), 0.0)
    dscores = cast(kept, tensor_dtype(grad))
    return dscores, _mask_gradient(kept, mask, dscores) if mask_grad else None


def _softmax(
    scores: Tensor,
    mask: Tensor | None,
    scale: float,
    *,
    padding_mask: Tensor | None = None,
    causal: bool = False,
    mask_grad: bool = False,
) -> Tensor:
    """softmax(scores * scale + mask) over the kept positions, and exactly 0 elsewhere."""
    logits = _logits(scores, mask, scale)
    keep = _keep(scores, mask, padding_mask, causal, paddle.logical_not(logits <= constant(-math.inf, logits)))
    # Paddle's softmax makes NaN of a row of -inf, and 1e-28 of a single one.
    row_has_a_key = paddle.any(keep, -1, keepdim=True)
    weights = paddle.nn.functional.softmax(select(row_has_a_key, select(keep, logits, -math.inf), 0.0), -1)
    return cast(select(keep, weights, 0.0), tensor_dtype(scores))


def _softmax_backward(
    grad: Tensor, y: Tensor, scale: float, *, mask: Tensor | None = None, causal: bool = False, mask_grad: bool = False
) -> tuple[Tensor, Tensor | None]:
    """y * (grad - sum(grad * y)), in which a position of weight 0 takes no part."""
    wide = compute_dtype(*dtypes_of(y, mask))
    weights = cast(y, wide)
    used = non_zero(weights)  # Paddle's != takes values within 1e-8 for equal.
    products = select(used, cast(grad, wide), 0.0) * weights
    dlogits = select(used, products - weights * blocked_sum(products, -1), 0.0)
    dscores = cast(_scaled(dlogits, scale), tensor_dtype(y))
    return dscores, _mask_gradient(dlogits, mask, dscores) if mask_grad else None


def _is_additive(mask: Tensor | None) -> bool:
    return mask is not None and tensor_dtype(mask) in FLOATS


def _scaled(values: Tensor, scale: float) -> Tensor:
    return values if scale == 1 else values * scale


def _logits(scores: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    wide = compute_dtype(*dtypes_of(scores, mask))
    scaled = _scaled(cast(scores, wide), scale)
    return scaled + cast(mask, wide) if _is_additive(mask) else scaled


def _keep(
    scores: Tensor, mask: Tensor | None, padding_mask: Tensor | None, causal: bool, also: Tensor | None = None
) -> Tensor | None:
    """Where every mask keeps, in a shape that broadcasts to the scores'. None means everywhere."""
    conditions = [] if mask is None or _is_additive(mask) else [non_zero(mask)]
    if padding_mask is not None:
        batch, keys = sizes(padding_mask)
        conditions.append(non_zero(padding_mask).reshape([batch, *[1] * (scores.ndim - 2), keys]))
    if causal:
        queries, keys = sizes(scores)[-2:]
        conditions.append(positions(keys, scores) <= positions(queries, scores).unsqueeze(-1) + (keys - queries))
    if also is not None:
        conditions.append(also)
    return functools.reduce(paddle.logical_and, conditions) if conditions else None


def _mask_gradient(gradient: Tensor, mask: Tensor, dscores: Tensor) -> Tensor:
    for axis, size in enumerate(mask.shape):
        if size != gradient.shape[axis]:
            gradient = blocked_sum(gradient, axis)
    gradient = cast(gradient, tensor_dtype(mask))
    return distinct_copy(gradient) if gradient is dscores else gradient


def _run_mask_add_backward(backward: Callable[..., Any], call: Call, grads: Tensors, saved: Tensors) -> Any:
    keywords = {"padding_mask": saved["padding_mask"]} if "padding_mask" in saved else {}
    return backward(grads["y"], saved.get("mask"), **keywords)


def _run_softmax_backward(backward: Callable[..., Any], call: Call, grads: Tensors, saved: Tensors) -> Any:
    keywords = {"mask": saved["mask"]} if "mask" in saved else {}
    return backward(grads["y"], saved["y"], call.options["scale"], **keywords)


_define = functools.partial(
    define,
    features=["no_mask", "select_mask", "mixed_dtypes"],
    masks=("mask", "padding_mask"),
    without_gradient=("padding_mask",),
    describe=_describe,
    call_class=_call_class,
)
_Backward = functools.partial(
    Backward, returns=lambda call: {name: call.inputs.get(name) for name in ("scores", "mask")}
)

MASK_ADD = _define(
    "mask_add",
    sample=reference.sample_mask_add,
    backward=_Backward(
        function=_mask_add_backward,
        sample=reference.sample_mask_add_backward,
        saved=lambda call: [name for name in call.inputs if name != "scores"],
        run=_run_mask_add_backward,
    ),
)(_mask_add)

MASKED_SOFTMAX = _define(
    "masked_softmax",
    sample=reference.sample_softmax,
    backward=_Backward(
        function=_softmax_backward,
        sample=reference.sample_softmax_backward,
        saved=lambda call: ["y", "mask"] if call.options["mask_grad"] else ["y"],
        run=_run_softmax_backward,
    ),
)(_softmax)
