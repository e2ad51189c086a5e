"""What RMSNorm and LayerNorm share: their checks, their axes, their residual, and their form in stock ops."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

from paddle import Tensor

from normdispatch._paddle.tensors import Tensors, tensor_dtype
from normdispatch._paddle.tracing import hidden_from_tracers
from normdispatch.autograd.copies import distinct_copy
from normdispatch.dispatch.arguments import check_tensor, is_symbolic
from normdispatch.dispatch.contract import Call, TensorSpec
from normdispatch.dispatch.op import Backward, Description, Function, Op, size_bucket
from normdispatch.dispatch.plan import dispatch
from normdispatch.dtypes import compute_dtype, float_dtype_name, promote
from normdispatch.ops import normalising
from normdispatch.ops.checks import check_floats, finite_number, integer, same_shape
from normdispatch.ops.define import define
from normdispatch.ops.primitives import blocked_sum, cast, dtypes_of, reshape, sizes

# It is compared by identity, since a tensor would answer == with its own errors. Any other -1 takes the longer way.
LAST = -1

_ADDENDS = "x", "residual"
_LIKE_X = *_ADDENDS, "gate"


@hidden_from_tracers
def over_axes(op: Op, tensors: tuple[Tensor | None, ...], options: tuple[Any, ...], axis: object) -> Any:
    """Kernels normalise the last axis alone, so merge the normalised axes into one."""
    x: Tensor = tensors[0]
    check_tensor("x", x)
    if (first := _normalised_axis(axis, x.ndim)) == x.ndim - 1:
        return dispatch(op, tensors, options)
    given = {name: tensor for name, tensor in zip(op.signature.inputs, tensors, strict=True) if tensor is not None}
    normalised_shape(given, axis)
    merged = {name: _merge_axes(tensor, first if name in _LIKE_X else 0) for name, tensor in given.items()}
    result = dispatch(op, tuple(map(merged.get, op.signature.inputs)), options)
    restored = sizes(x)
    return tuple(reshape(t, restored) for t in result) if isinstance(result, tuple) else reshape(result, restored)


def normalised_shape(tensors: Mapping[str, Any], axis: object) -> list[int]:
    """The sizes of x from `axis` on. It raises unless each parameter fits those axes, and each other tensor x."""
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


def describe(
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
    return Description(
        outputs,
        options,
        {"no_weight": "weight" not in inputs, "no_bias": "bias" not in inputs, "mixed_dtypes": len(dtypes) > 1},
    )


def _call_class(call: Call) -> object:
    x = call.inputs["x"]
    return call.options, len(x.shape), x.shape[-1], size_bucket(x.size)


def forward(
    tensors: Mapping[str, Tensor | None],
    epsilon: float,
    centred: bool,
    weight_offset: float,
    out_dtype: str | None,
    round_to: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """y = (round_to(n) * (weight + weight_offset) + bias) * silu(gate), for n the normalised x + residual."""
    x, residual, gate = tensors["x"], tensors["residual"], tensors.get("gate")
    out_dtype = out_dtype or tensor_dtype(x)
    wide = compute_dtype(out_dtype, *dtypes_of(*tensors.values()))
    if residual is not None:
        x = cast(cast(x, wide) + cast(residual, wide), promote(*dtypes_of(x, residual)))
    normalised, _ = normalising.normalise(cast(x, wide), [-1], epsilon, centred)
    y = _affine(_rounded(normalised, round_to), tensors, weight_offset)
    y = cast(y if gate is None else y * normalising.silu(cast(gate, wide)), out_dtype)
    return y if residual is None else (y, x)


def backward(
    grad: Tensor,
    total_grad: Tensor | None,
    tensors: Mapping[str, Tensor | None],
    epsilon: float,
    centred: bool,
    weight_offset: float,
    round_to: str | None = None,
) -> dict[str, Tensor]:
    """The gradient of each tensor that is given."""
    weight, gate = tensors["weight"], tensors.get("gate")
    wide = compute_dtype(*dtypes_of(grad, *tensors.values()))
    normalised, inverse = normalising.normalise(cast(tensors["x"], wide), [-1], epsilon, centred)
    grad, rounded, gradients = cast(grad, wide), _rounded(normalised, round_to), {}
    if gate is not None:
        gate = cast(gate, wide)
        gradients["gate"] = grad * _affine(rounded, tensors, weight_offset) * normalising.silu_slope(gate)
        grad = grad * normalising.silu(gate)
    scaled = _affine(grad, {"weight": weight}, weight_offset)
    dx = normalising.input_gradient(scaled, normalised, inverse, [-1], centred)
    gradients["x"] = dx if total_grad is None else dx + cast(total_grad, wide)
    if weight is not None:
        gradients["weight"] = _sum_rows(grad * rounded)
    if tensors["bias"] is not None:
        gradients["bias"] = _sum_rows(grad)
    return {name: cast(gradient, tensor_dtype(tensors[name])) for name, gradient in gradients.items()}


def _rounded(values: Tensor, dtype: str | None) -> Tensor:
    return values if dtype is None else cast(cast(values, dtype), tensor_dtype(values))


def _affine(values: Tensor, parameters: Mapping[str, Tensor | None], offset: float) -> Tensor:
    weight, bias, wide = parameters["weight"], parameters.get("bias"), tensor_dtype(values)
    if weight is not None:
        values = values * (cast(weight, wide) + offset if offset else cast(weight, wide))
    return values if bias is None else values + cast(bias, wide)


def _sum_rows(values: Tensor) -> Tensor:
    return blocked_sum(values.reshape([-1, values.shape[-1]]), 0).reshape([-1])


def define_row_norm(
    name: str, parameters: tuple[str, ...], function: Function, sample_backward: Function, **overrides: Any
) -> Callable[[Function], Op]:
    """`function` is the backward. It gets `parameters` by position even where they are absent, and returns theirs."""

    def saved(call: Call) -> list[str]:
        # The sum stands for both x and the residual, and the caller keeps it anyway.
        return ["total" if "residual" in call.inputs else "x", *(name for name in call.inputs if name not in _ADDENDS)]

    def run(backward: Function, call: Call, grads: Tensors, saved: Tensors) -> Any:
        keywords = dict(saved)
        x = keywords.pop("total" if "total" in saved else "x")
        positional = [keywords.pop(name, None) for name in parameters]
        if "total" in grads:
            keywords["total_grad"] = grads["total"]
        return backward(grads["y"], x, *positional, call.options["epsilon"], **keywords)

    def returns(call: Call) -> Mapping[str, TensorSpec | None]:
        specs: dict[str, TensorSpec | None] = dict.fromkeys(("x", *parameters))
        specs |= {name: spec for name, spec in call.inputs.items() if name != "residual"}
        if "residual" in call.inputs:
            specs["x"] = call.outputs["total"]._replace(needs_grad=any(call.inputs[it].needs_grad for it in _ADDENDS))
        return specs

    return define(
        name,
        features=["mixed_dtypes", *(f"no_{parameter}" for parameter in parameters)],
        call_class=_call_class,
        precisions=lambda call: [
            *(spec.dtype for spec in (*call.inputs.values(), *call.outputs.values())),
            call.options.get("round_to"),
        ],
        backward=Backward(
            function=function,
            sample=sample_backward,
            saved=saved,
            run=run,
            returns=returns,
            to_inputs=_to_inputs,
            later_results_of=_ADDENDS,
            without_first_gradient=_when_only_the_sum_is_used,
        ),
        **overrides,
    )


def _to_inputs(call: Call, gradients: Tensors) -> Tensors:
    """The gradient of the sum is that of both addends."""
    if "residual" not in call.inputs or "x" not in gradients:
        return gradients
    result = dict(gradients)
    shared = result.pop("x")
    for name in _ADDENDS:
        if call.inputs[name].needs_grad:
            grad = cast(shared, call.inputs[name].dtype)
            result[name] = distinct_copy(grad) if grad is result.get("x") else grad
    return result


def _when_only_the_sum_is_used(call: Call, grads: Tensors) -> Tensors:
    """No kernel runs, so a NaN in the unused norm cannot spoil the gradient."""
    return _to_inputs(call, {"x": grads["total"]})
