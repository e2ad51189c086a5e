"""RMSNorm as the dispatcher sees it: valid arguments, features, and the shape of its backward."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from normdispatch.dispatch.contract import Call, TensorSpec
from normdispatch.dispatch.copies import distinct_copy
from normdispatch.dispatch.dtypes import float_dtype_name, promote
from normdispatch.dispatch.op import Description, Op, Tensors, size_bucket
from normdispatch.dispatch.tensors import zeros
from normdispatch.ops.checks import check_floats, finite_number, same_shape
from normdispatch.ops.primitives import cast
from normdispatch.ops.rms_norm import composed, sampling


class RmsNorm(Op):
    name = "rms_norm"
    inputs = ("x", "weight", "bias", "residual")
    required = ("x",)
    positional = ("x", "weight", "epsilon")
    features = frozenset({"bias", "residual", "no_weight", "mixed_dtypes", "weight_offset", "round_to", "out_dtype"})
    composed_forward = staticmethod(composed.forward)
    composed_backward = staticmethod(composed.backward)
    sample_forward = staticmethod(sampling.sample_forward)
    sample_backward = staticmethod(sampling.sample_backward)

    def describe(self, inputs: Mapping[str, TensorSpec], options: tuple[Any, ...]) -> Description:
        check_floats(inputs)
        _check_shapes(inputs)
        x = inputs["x"]
        epsilon, weight_offset, round_to, out_dtype = options
        epsilon = finite_number(epsilon, "epsilon", lowest=0)
        weight_offset = finite_number(weight_offset, "weight_offset")
        if weight_offset and "weight" not in inputs:
            raise ValueError("weight_offset needs a weight to be added to")
        round_to = None if round_to is None else float_dtype_name(round_to, "round_to")
        out_dtype = x.dtype if out_dtype is None else float_dtype_name(out_dtype, "out_dtype")
        dtypes = {spec.dtype for spec in inputs.values()}
        # Rounding to the dtype of the arithmetic changes nothing, and should not keep a simple kernel out.
        if round_to == "float64" or (round_to == "float32" and "float64" not in {*dtypes, out_dtype}):
            round_to = None

        outputs = {"y": TensorSpec(x.shape, out_dtype)}
        if "residual" in inputs:
            outputs["total"] = TensorSpec(x.shape, promote(x.dtype, inputs["residual"].dtype))
        features = {
            "bias": "bias" in inputs,
            "residual": "residual" in inputs,
            "no_weight": "weight" not in inputs,
            "mixed_dtypes": len(dtypes) > 1,
            "weight_offset": weight_offset != 0,
            "round_to": round_to is not None,
            "out_dtype": out_dtype != x.dtype,
        }
        return Description(
            outputs,
            {
                "epsilon": epsilon,
                "weight_offset": weight_offset,
                "round_to": round_to,
                "out_dtype": out_dtype if features["out_dtype"] else None,
            },
            frozenset(name for name, used in features.items() if used),
        )

    def call_class(self, call: Call) -> object:
        x = call.inputs["x"]
        return call.options, len(x.shape), x.shape[-1], size_bucket(x.size)

    def precisions(self, call: Call) -> Iterable[str | None]:
        return [*super().precisions(call), call.options["round_to"]]

    def saved(self, call: Call) -> tuple[str, ...]:
        # The sum stands for both x and the residual, and the caller keeps it anyway.
        source = "total" if "residual" in call.inputs else "x"
        return (source, *(name for name in ("weight", "bias") if name in call.inputs))

    def run_backward(self, backward: Callable[..., Any], call: Call, grads: Tensors, saved: Tensors) -> Any:
        keywords = {"bias": saved["bias"]} if "bias" in saved else {}
        if "total" in grads:
            keywords["total_grad"] = grads["total"]
        x = saved["total"] if "total" in saved else saved["x"]
        return backward(grads["y"], x, saved.get("weight"), call.options["epsilon"], **keywords)

    def gradient_specs(self, call: Call) -> Mapping[str, TensorSpec | None]:
        inputs = call.inputs
        x = inputs["x"]
        if "residual" in inputs:
            x = call.outputs["total"]._replace(needs_grad=x.needs_grad or inputs["residual"].needs_grad)
        specs = {"x": x, "weight": inputs.get("weight")}
        return {**specs, "bias": inputs["bias"]} if "bias" in inputs else specs

    def gradients_without_first_output(self, call: Call, grads: Tensors) -> Tensors:
        grad = grads["total"]
        parameters = {name: spec for name, spec in call.inputs.items() if name in ("weight", "bias")}
        return {"x": grad, **{name: zeros(spec.shape, spec.dtype, grad.place) for name, spec in parameters.items()}}

    def input_gradients(self, call: Call, gradients: Tensors) -> Tensors:
        if "residual" not in call.inputs or "x" not in gradients:
            return gradients
        result = dict(gradients)
        shared = result.pop("x")
        for name in ("x", "residual"):
            if call.inputs[name].needs_grad:
                grad = cast(shared, call.inputs[name].dtype)
                result[name] = distinct_copy(grad) if grad is result.get("x") else grad
        return result


def _check_shapes(inputs: Mapping[str, TensorSpec]) -> None:
    shape = inputs["x"].shape
    if not shape:
        raise ValueError("x must have at least one axis to normalise")
    for name, spec in inputs.items():
        expected = shape if name in ("x", "residual") else shape[-1:]
        if not same_shape(spec.shape, expected):
            raise ValueError(
                f"{name} must have shape {list(expected)} to fit x of shape {list(shape)}, not {list(spec.shape)}"
            )


RMS_NORM = RmsNorm()
