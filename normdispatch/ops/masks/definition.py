"""The mask ops as the dispatcher sees them: valid arguments, features, and the shape of their backward."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from normdispatch.dispatch.contract import Call, TensorSpec
from normdispatch.dispatch.dtypes import FLOATS
from normdispatch.dispatch.op import Description, Op, Tensors, size_bucket
from normdispatch.ops.checks import broadcasts_to, check_floats, check_mask_dtype, finite_number, flag, same_shape
from normdispatch.ops.masks import composed, sampling


class _MaskOp(Op):
    inputs = ("scores", "mask", "padding_mask")
    required = ("scores",)
    without_gradient = ("padding_mask",)
    features = frozenset({"no_mask", "select_mask", "mixed_dtypes", "padding_mask", "causal", "mask_grad"})

    def describe(self, inputs: Mapping[str, TensorSpec], options: tuple[Any, ...]) -> Description:
        scores, mask = inputs["scores"], inputs.get("mask")
        check_floats({"scores": scores})
        if len(scores.shape) < 2:
            raise ValueError(f"scores must end in the axes [queries, keys], but has shape {list(scores.shape)}")
        if mask is not None:
            _check_mask(mask, scores.shape)
        if "padding_mask" in inputs:
            _check_padding_mask(inputs["padding_mask"], scores.shape)
        settings = {"causal": flag(options[0], "causal"), "mask_grad": mask is not None and mask.needs_grad}
        features = {
            **settings,
            "no_mask": mask is None,
            "select_mask": mask is not None and mask.dtype not in FLOATS,
            "mixed_dtypes": mask is not None and mask.dtype in FLOATS and mask.dtype != scores.dtype,
            "padding_mask": "padding_mask" in inputs,
        }
        used = frozenset(name for name, is_used in features.items() if is_used)
        return Description({"y": TensorSpec(scores.shape, scores.dtype)}, settings, used)

    def call_class(self, call: Call) -> object:
        scores = call.inputs["scores"]
        keys = scores.shape[-1]
        # Kernels take other paths for each axis that broadcasts, and for keys that do not fill a vector.
        ones = [[size == 1 for size in spec.shape] for spec in call.inputs.values()]
        return call.options, ones, keys % 8, size_bucket(keys), size_bucket(scores.size)

    def gradient_specs(self, call: Call) -> Mapping[str, TensorSpec | None]:
        return {"scores": call.inputs["scores"], "mask": call.inputs.get("mask")}


class MaskAdd(_MaskOp):
    name = "mask_add"
    positional = ("scores", "mask")
    composed_forward = staticmethod(composed.mask_add_forward)
    composed_backward = staticmethod(composed.mask_add_backward)
    sample_forward = staticmethod(sampling.mask_add_forward)
    sample_backward = staticmethod(sampling.mask_add_backward)

    def saved(self, call: Call) -> tuple[str, ...]:
        return tuple(name for name in call.inputs if name != "scores")

    def run_backward(self, backward: Callable[..., Any], call: Call, grads: Tensors, saved: Tensors) -> Any:
        keywords = {"padding_mask": saved["padding_mask"]} if "padding_mask" in saved else {}
        return backward(grads["y"], saved.get("mask"), **keywords)


class MaskedSoftmax(_MaskOp):
    name = "masked_softmax"
    positional = ("scores", "mask", "scale")
    composed_forward = staticmethod(composed.softmax_forward)
    composed_backward = staticmethod(composed.softmax_backward)
    sample_forward = staticmethod(sampling.softmax_forward)
    sample_backward = staticmethod(sampling.softmax_backward)

    def describe(self, inputs: Mapping[str, TensorSpec], options: tuple[Any, ...]) -> Description:
        description = super().describe(inputs, options)
        description.options["scale"] = finite_number(options[1], "scale")
        return description

    def saved(self, call: Call) -> tuple[str, ...]:
        return ("y", "mask") if call.options["mask_grad"] else ("y",)

    def run_backward(self, backward: Callable[..., Any], call: Call, grads: Tensors, saved: Tensors) -> Any:
        keywords = {"mask": saved["mask"]} if "mask" in saved else {}
        return backward(grads["y"], saved["y"], call.options["scale"], **keywords)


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


MASK_ADD = MaskAdd()
MASKED_SOFTMAX = MaskedSoftmax()
