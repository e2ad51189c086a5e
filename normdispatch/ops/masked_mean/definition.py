"""masked_mean as the dispatcher sees it: valid arguments, features, and the shape of its backward."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from normdispatch.dispatch.contract import Call, TensorSpec
from normdispatch.dispatch.op import Description, Op, Tensors, size_bucket
from normdispatch.ops.checks import broadcasts_to, check_floats, check_mask_dtype
from normdispatch.ops.masked_mean import composed, sampling


class MaskedMean(Op):
    name = "masked_mean"
    inputs = required = positional = ("values", "mask")
    without_gradient = ("mask",)
    features = frozenset({"broadcast_mask"})
    composed_forward = staticmethod(composed.forward)
    composed_backward = staticmethod(composed.backward)
    sample_forward = staticmethod(sampling.sample_forward)
    sample_backward = staticmethod(sampling.sample_backward)

    def describe(self, inputs: Mapping[str, TensorSpec], options: tuple[Any, ...]) -> Description:
        values, mask = inputs["values"], inputs["mask"]
        check_floats({"values": values})
        check_mask_dtype("mask", mask.dtype)
        if not broadcasts_to(mask.shape, values.shape):
            raise ValueError(
                f"mask must have the rank of values and broadcast to its shape {list(values.shape)}, "
                f"but has shape {list(mask.shape)}"
            )
        features = self.features if mask.shape != values.shape else frozenset()
        return Description({"y": TensorSpec((), values.dtype)}, {}, features)

    def call_class(self, call: Call) -> object:
        return [(len(spec.shape), size_bucket(spec.size)) for spec in call.inputs.values()]

    def saved(self, call: Call) -> tuple[str, ...]:
        return ("mask",)

    def gradient_specs(self, call: Call) -> Mapping[str, TensorSpec | None]:
        return {"values": call.inputs["values"]}

    def run_backward(self, backward: Callable[..., Any], call: Call, grads: Tensors, saved: Tensors) -> Any:
        return backward(grads["y"], saved["mask"], call.inputs["values"].shape)


MASKED_MEAN = MaskedMean()
