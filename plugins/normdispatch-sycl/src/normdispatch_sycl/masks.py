"""The `mask_add` and `masked_softmax` kernels. Fields and tensors are in the order of masked_row.hpp and masks.hpp."""

from __future__ import annotations

from collections.abc import Sequence

import paddle

import normdispatch as nd
from normdispatch.kit import gradient_spec, item_bytes

from .library import Function, Ops, bind

_MOST_AXES = 9


def _padded(shape: Sequence[int]) -> list[int]:
    return [*shape, *[1] * (_MOST_AXES - len(shape))]


def _mask_fields(mask: nd.TensorSpec | None, may_be_added: bool) -> list[int]:
    if mask is None:
        return [0, 0, *_padded(())]
    is_float = "float" in mask.dtype
    return [0 if is_float and may_be_added else item_bytes(mask.dtype), int(is_float), *_padded(mask.shape)]


def _fields(call: nd.Call) -> list[int | float]:
    shape, padding, options = call.inputs["scores"].shape, call.inputs.get("padding_mask"), call.options
    if padding is not None:
        padding = padding._replace(shape=(padding.shape[0], *[1] * (len(shape) - 2), shape[-1]))
    masks = *_mask_fields(call.inputs.get("mask"), True), *_mask_fields(padding, False)
    numbers = float(options.get("scale", 1.0)), float(paddle.finfo(getattr(paddle, call.dtype)).min)
    return [len(shape), *_padded(shape), *masks, int(options["causal"]), int(options["mask_grad"]), *numbers]


def _inputs(call: nd.Call) -> list[nd.TensorSpec | None]:
    return [call.inputs.get(name) for name in ("scores", "mask", "padding_mask")]


def _prepare_forward(call: nd.Call) -> Function:
    launch = bind(call, f"{call.op}_forward", _fields(call), _inputs(call), [call.outputs["y"]])
    return lambda scores, mask, scale=1.0, padding_mask=None: launch(scores, mask, padding_mask)[0]


def _prepare_backward(call: nd.Call) -> Function:
    results = [gradient_spec(call, "scores"), gradient_spec(call, "mask")]
    launch = bind(call, f"{call.op}_backward", _fields(call), [*_inputs(call), call.outputs["y"]], results)
    if call.op == "mask_add":
        return lambda grad, mask, padding_mask=None: launch(grad, mask, padding_mask, None)
    return lambda grad, y, scale, mask=None: launch(grad, None, None, y)


_FEATURES = ["no_mask", "select_mask", "mixed_dtypes", "padding_mask", "causal", "mask_grad"]
OPS: Ops = dict.fromkeys(("mask_add", "masked_softmax"), (_prepare_forward, _prepare_backward, _FEATURES))
