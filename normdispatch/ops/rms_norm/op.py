"""RMSNorm: its public functions, its checks, and its form in stock Paddle ops."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

from paddle import Tensor

from normdispatch._paddle.tensors import Tensors, tensor_dtype, zeros
from normdispatch._paddle.tracing import hidden_from_tracers, not_rewritten
from normdispatch.autograd.copies import distinct_copy
from normdispatch.dispatch.arguments import check_tensor, is_symbolic
from normdispatch.dispatch.contract import Call, TensorSpec
from normdispatch.dispatch.op import Backward, Description, size_bucket
from normdispatch.dispatch.plan import dispatch
from normdispatch.dtypes import compute_dtype, float_dtype_name, promote
from normdispatch.ops.checks import check_floats, finite_number, integer, same_shape
from normdispatch.ops.define import define
from normdispatch.ops.primitives import blocked_sum, cast, dtypes_of, reshape, rsqrt, sizes
from normdispatch.ops.rms_norm import reference

# It is compared by identity, since a tensor would answer == with its own errors. Any other -1 takes the longer way.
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
    """The sizes of x from `axis` on. It raises unless the residual fits x, and each other tensor those axes."""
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


def _describe(
    inputs: Mapping[str, TensorSpec], epsilon: Any, weight_offset: Any, round_to: Any, out_dtype: Any
) -> Description:
    check_floats(inputs)
    x = inputs["x"]
    if not x.shape:
        raise ValueError("x must have at least one axis to normalise")
    for name, spec in inputs.items():
        if not same_shape(spec.shape, expected := x.shape if name in _LIKE_X else x.shape[-1:]):
            raise ValueError(
                f"{name} must have shape {list(expected)} to fit x of shape {list(x.shape)}, not {list(spec.shape)}"
            )
    round_to = None if round_to is None else float_dtype_name(round_to, "round_to")
    out_dtype = x.dtype if out_dtype is None else float_dtype_name(out_dtype, "out_dtype")
    dtypes = {spec.dtype for spec in inputs.values()}
    wide = compute_dtype(out_dtype, *dtypes)
    options = {
        "epsilon": finite_number(epsilon, "epsilon", lowest=0, dtype=wide),
        "weight_offset": finite_number(weight_offset, "weight_offset", dtype=wide),
        # Rounding to the dtype of the arithmetic changes nothing, and should not keep a simple kernel out.
        "round_to": None if round_to in ("float64", wide) else round_to,
        "out_dtype": None if out_dtype == x.dtype else out_dtype,
    }
    if options["weight_offset"] and "weight" not in inputs:
        raise ValueError("weight_offset needs a weight to be added to")
    outputs = {"y": TensorSpec(x.shape, out_dtype)}
    if "residual" in inputs:
        outputs["total"] = TensorSpec(x.shape, promote(x.dtype, inputs["residual"].dtype))
    return Description(outputs, options, {"no_weight": "weight" not in inputs, "mixed_dtypes": len(dtypes) > 1})


def _call_class(call: Call) -> object:
    x = call.inputs["x"]
    return call.options, len(x.shape), x.shape[-1], size_bucket(x.size)


def _backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    epsilon: float,
    *,
    bias: Tensor | None = None,
    total_grad: Tensor | None = None,
    weight_offset: float = 0.0,
    round_to: str | None = None,
    out_dtype: str | None = None,
) -> tuple[Tensor | None, ...]:
    """dx = (g - n * mean(g * n)) / rms, for n the normalised x and g the gradient that reaches n."""
    wide = compute_dtype(*dtypes_of(grad, x, weight, bias))
    h, grad = cast(x, wide), cast(grad, wide)
    inverse_rms = _inverse_rms(h, epsilon)
    normalised = h * inverse_rms
    scaled = grad if weight is None else grad * _factor(weight, weight_offset, wide)
    dx = (scaled - normalised * _row_mean(scaled * normalised)) * inverse_rms
    if total_grad is not None:
        dx = dx + cast(total_grad, wide)
    dweight = None if weight is None else _sum_rows(grad * _rounded(normalised, round_to, wide), weight)
    gradients = cast(dx, tensor_dtype(x)), dweight
    return gradients if bias is None else (*gradients, _sum_rows(grad, bias))


def _row_mean(values: Tensor) -> Tensor:
    width = values.shape[-1]
    return values.mean(-1, keepdim=True) if width == -1 else blocked_sum(values, -1) * (1.0 / width)


def _inverse_rms(h: Tensor, epsilon: float) -> Tensor:
    return rsqrt(_row_mean(h * h) + epsilon)  # On the CPU, h * h is three times as fast as pow.


def _rounded(values: Tensor, dtype: str | None, wide: str) -> Tensor:
    return values if dtype is None else cast(cast(values, dtype), wide)


def _factor(weight: Tensor, offset: float, wide: str) -> Tensor:
    return cast(weight, wide) + offset if offset else cast(weight, wide)


def _sum_rows(values: Tensor, parameter: Tensor) -> Tensor:
    total = blocked_sum(values.reshape([-1, values.shape[-1]]), 0)
    return cast(total.reshape([-1]), tensor_dtype(parameter))


def _saved(call: Call) -> list[str]:
    """The sum stands for both x and the residual, and the caller keeps it anyway."""
    return ["total" if "residual" in call.inputs else "x", *(name for name in call.inputs if name not in _LIKE_X)]


def _run_backward(backward: Callable[..., Any], call: Call, grads: Tensors, saved: Tensors) -> Any:
    keywords = {"bias": saved["bias"]} if "bias" in saved else {}
    if "total" in grads:
        keywords["total_grad"] = grads["total"]
    x = saved["total"] if "total" in saved else saved["x"]
    return backward(grads["y"], x, saved.get("weight"), call.options["epsilon"], **keywords)


def _gradient_specs(call: Call) -> Mapping[str, TensorSpec | None]:
    inputs, x = call.inputs, call.inputs["x"]
    if "residual" in inputs:
        x = call.outputs["total"]._replace(needs_grad=x.needs_grad or inputs["residual"].needs_grad)
    specs = {"x": x, "weight": inputs.get("weight")}
    return {**specs, "bias": inputs["bias"]} if "bias" in inputs else specs


def _to_inputs(call: Call, gradients: Tensors) -> Tensors:
    """The gradient of the sum is that of both addends."""
    if "residual" not in call.inputs or "x" not in gradients:
        return gradients
    result = dict(gradients)
    shared = result.pop("x")
    for name in _LIKE_X:
        if call.inputs[name].needs_grad:
            grad = cast(shared, call.inputs[name].dtype)
            result[name] = distinct_copy(grad) if grad is result.get("x") else grad
    return result


def _when_only_the_sum_is_used(call: Call, grads: Tensors) -> Tensors:
    """No kernel runs, so a NaN in the unused norm cannot spoil the gradient."""
    grad = grads["total"]
    parameters = {name: zeros(*spec[:2], grad.place) for name, spec in call.inputs.items() if name not in _LIKE_X}
    return _to_inputs(call, {"x": grad, **parameters})


def _composed(
    x: Tensor,
    weight: Tensor | None,
    epsilon: float,
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    weight_offset: float = 0.0,
    round_to: str | None = None,
    out_dtype: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """y = round_to(h / sqrt(mean(h * h) + epsilon)) * (weight + weight_offset) + bias, for h = x + residual."""
    out_dtype = out_dtype or tensor_dtype(x)
    wide = compute_dtype(out_dtype, *dtypes_of(x, weight, bias, residual))
    if residual is not None:
        x = cast(cast(x, wide) + cast(residual, wide), promote(*dtypes_of(x, residual)))
    h = cast(x, wide)
    y = _rounded(h * _inverse_rms(h, epsilon), round_to, wide)
    if weight is not None:
        y = y * _factor(weight, weight_offset, wide)
    if bias is not None:
        y = y + cast(bias, wide)
    y = cast(y, out_dtype)
    return y if residual is None else (y, x)


RMS_NORM = define(
    "rms_norm",
    features=["no_weight", "mixed_dtypes"],
    describe=_describe,
    call_class=_call_class,
    precisions=lambda call: [*(it.dtype for it in {**call.inputs, **call.outputs}.values()), call.options["round_to"]],
    sample=reference.sample_forward,
    backward=Backward(
        function=_backward,
        sample=reference.sample_backward,
        saved=_saved,
        run=_run_backward,
        returns=_gradient_specs,
        to_inputs=_to_inputs,
        without_first_gradient=_when_only_the_sum_is_used,
    ),
)(_composed)
