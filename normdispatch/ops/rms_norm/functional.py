"""The public RMSNorm functions."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from paddle import Tensor

from normdispatch.dispatch.arguments import check_tensor, is_symbolic
from normdispatch.dispatch.dispatcher import dispatch
from normdispatch.dispatch.tracing import hidden_from_tracers, not_rewritten
from normdispatch.ops.checks import integer, same_shape
from normdispatch.ops.layout import reshape
from normdispatch.ops.primitives import sizes
from normdispatch.ops.rms_norm.definition import RMS_NORM

# Compared by identity, since a tensor would answer == with its own errors. Any other -1 takes the longer way.
_LAST = -1
_LIKE_X = ("x", "residual")


@not_rewritten
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    epsilon: float = 1e-6,
    *,
    bias: Tensor | None = None,
    begin_norm_axis: int = -1,
    weight_offset: float = 0.0,
    round_to: Any = None,
    out_dtype: Any = None,
) -> Tensor:
    """x / sqrt(mean(x * x) + epsilon) * (weight + weight_offset) + bias, rounded once, at the end.

    Args:
        x: A float32, float64, float16 or bfloat16 tensor. Half types are computed in float32.
        weight, bias: Shaped like the normalised axes, or flat. Their dtypes may differ from x's.
        begin_norm_axis: The mean is taken over this axis and all that follow it.
        weight_offset: Added to the weight before any rounding; 1.0 for Gemma3.
        round_to: A dtype to round the normalised value to before the multiply, as Llama and Mistral do.
        out_dtype: The result's dtype, by default x's.
    """
    if begin_norm_axis is not _LAST:
        return _over_axes((x, weight, bias, None), (epsilon, weight_offset, round_to, out_dtype), begin_norm_axis)
    return dispatch(RMS_NORM, (x, weight, bias, None), (epsilon, weight_offset, round_to, out_dtype))


@not_rewritten
def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    epsilon: float = 1e-6,
    *,
    bias: Tensor | None = None,
    begin_norm_axis: int = -1,
    weight_offset: float = 0.0,
    round_to: Any = None,
    out_dtype: Any = None,
) -> tuple[Tensor, Tensor]:
    """(rms_norm(x + residual), x + residual) in one pass, with the options of `rms_norm`.

    The sum has the promoted dtype, so a float32 residual stream stays float32, and it is that rounded sum which is
    normalised. The first result has x's dtype unless `out_dtype` says otherwise.
    """
    if residual is None:
        raise TypeError("residual must be a paddle.Tensor, not None; without one, call rms_norm")
    tensors, options = (x, weight, bias, residual), (epsilon, weight_offset, round_to, out_dtype)
    result: tuple[Tensor, Tensor] = (
        dispatch(RMS_NORM, tensors, options)
        if begin_norm_axis is _LAST
        else _over_axes(tensors, options, begin_norm_axis)
    )
    return result


@hidden_from_tracers
def _over_axes(tensors: tuple[Tensor | None, ...], options: tuple[Any, ...], axis: object) -> Any:
    """Kernels normalise the last axis alone, so merge the normalised axes into one."""
    x: Tensor = tensors[0]
    check_tensor("x", x)
    if (first := _normalised_axis(axis, x.ndim)) == x.ndim - 1:
        return dispatch(RMS_NORM, tensors, options)
    given = {name: tensor for name, tensor in zip(RMS_NORM.inputs, tensors, strict=True) if tensor is not None}
    normalised_shape(given, axis)
    merged = {name: _merge_axes(tensor, first if name in _LIKE_X else 0) for name, tensor in given.items()}
    result = dispatch(RMS_NORM, tuple(map(merged.get, RMS_NORM.inputs)), options)
    restored = sizes(x)
    return tuple(reshape(t, restored) for t in result) if isinstance(result, tuple) else reshape(result, restored)


def normalised_shape(tensors: Mapping[str, Any], axis: object) -> list[int]:
    """Of x's axes from `axis` on. Raises unless the residual fits x, and each other tensor those axes."""
    for name, tensor in tensors.items():
        check_tensor(name, tensor)
    shape = list(tensors["x"].shape)
    trailing = shape[_normalised_axis(axis, len(shape)) :]
    flat = [-1 if -1 in trailing else math.prod(trailing)]
    for name, tensor in tensors.items():
        valid = [shape] if name in _LIKE_X else [flat] if flat == trailing else [flat, trailing]
        if not any(same_shape(tensor.shape, option) for option in valid):
            raise ValueError(
                f"{name} must have shape {' or '.join(map(str, valid))} to fit x of shape {shape} "
                f"with begin_norm_axis={axis}, not {list(tensor.shape)}"
            )
    return trailing


def _normalised_axis(axis: object, rank: int) -> int:
    index = integer(axis, "begin_norm_axis")
    if not -rank <= index < rank:
        raise ValueError(f"begin_norm_axis is {axis}, but x has {rank} axes")
    return index % rank


def _merge_axes(tensor: Tensor, first: int) -> Tensor:
    if is_symbolic(tensor):
        return tensor.flatten(first)
    return reshape(tensor, [*tensor.shape[:first], math.prod(tensor.shape[first:])])
