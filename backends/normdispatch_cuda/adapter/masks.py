"""The `mask_add` and `masked_softmax` kernels."""

from __future__ import annotations

from typing import Any

from paddle import Tensor

import normdispatch as nd
from normdispatch.kit import addresses, allocator, gradient_spec, stream_reader

from .. import masks
from ..driver import open_gpu
from .common import Function, Maybe, Ops, workspace


def _described(call: nd.Call) -> masks.Masked:
    mask, padding = (
        masks.Mask(*call.inputs[name][:2]) if name in call.inputs else None for name in ("mask", "padding_mask")
    )
    options = call.options["causal"], call.options.get("scale", 1.0)
    return masks.Masked(call.op == "masked_softmax", call.inputs["scores"].shape, call.dtype, mask, padding, *options)


def _prepare_forward(call: nd.Call) -> Function:
    launch, stream = masks.plan_forward(open_gpu(call.device_id), _described(call)), stream_reader(call)
    new_y = allocator(call, call.outputs["y"])

    def forward(scores: Tensor, mask: Maybe, scale: float = 1.0, padding_mask: Maybe = None) -> Maybe:
        y = new_y()
        launch(stream(), *addresses(scores, mask, padding_mask, None, y, None))
        return y

    return forward


def _prepare_backward(call: nd.Call) -> Function:
    plan = masks.BackwardPlan(open_gpu(call.device_id), _described(call), call.options["mask_grad"])
    stream = stream_reader(call)
    allocators = [
        *(allocator(call, gradient_spec(call, name)) for name in ("scores", "mask")),
        workspace(call, plan.workspace_bytes),
    ]

    def run(grad: Tensor, mask: Maybe, padding_mask: Maybe = None, y: Maybe = None) -> Any:
        results = [new() for new in allocators]
        plan.run(stream(), *addresses(grad, mask, padding_mask, y, *results))
        return results[:2]

    return run if call.op == "mask_add" else lambda grad, y, scale, mask=None: run(grad, None, None, y)


def refuse_mask(call: nd.Call) -> nd.Refusal | None:
    mask = call.inputs.get("mask")
    if mask is not None and len(masks.merged_axes(call.outputs["y"].shape[:-1], mask.shape)) > masks.MOST_AXES:
        return nd.Refusal(f"the mask's axes change between broadcasting and not more than {masks.MOST_AXES - 1} times")
    return None


_FEATURES = ["no_mask", "select_mask", "mixed_dtypes", "padding_mask", "causal", "mask_grad"]
OPS: Ops = dict.fromkeys(("mask_add", "masked_softmax"), (_prepare_forward, _prepare_backward, _FEATURES))
