"""The kernels of the plugin contract: each makes a plan for its signature, allocates, and hands over addresses."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from paddle import Tensor

import normdispatch as nd

from . import batch_norm, masks, rms_norm
from .driver import card
from .launch import DTYPES
from .tensors import addresses, allocator, stream_reader, workspace

# Below Paddle's own kernels, from 60 up, until these have passed `make gpu-check` on hardware.
PRIORITY = 40
TESTED_ON = "a CPU emulation only: it is unproven on a GPU"

Maybe: TypeAlias = Tensor | None
Function = Callable[..., Any]


def _wanted(call: nd.Call, name: str) -> nd.TensorSpec | None:
    spec = call.inputs.get(name)
    return spec if spec is not None and spec.needs_grad else None


def _rms_norm(call: nd.Call) -> rms_norm.RmsNorm:
    *leading, width = call.inputs["x"].shape
    dtypes: dict[str, Any] = {name: spec.dtype for name, spec in call.inputs.items()}
    options = {name: call.options[name] for name in ("round_to", "epsilon", "weight_offset")}
    return rms_norm.RmsNorm(math.prod(leading), width, y=call.outputs["y"].dtype, **dtypes, **options)


def _rms_norm_forward(call: nd.Call) -> Function:
    launch, stream = rms_norm.plan_forward(card(call.device_id), _rms_norm(call)), stream_reader(call)
    new_y, new_total = (allocator(call, call.outputs.get(name)) for name in ("y", "total"))

    def forward(x: Tensor, weight: Maybe, epsilon: float, bias: Maybe = None, residual: Maybe = None) -> Any:
        y, total = new_y(), new_total()
        launch(stream(), *addresses(x, residual, weight, bias, y, total))
        return y if total is None else (y, total)

    return forward


def _rms_norm_backward(call: nd.Call) -> Function:
    dx = call.outputs.get("total", call.inputs["x"]) if _wanted(call, "x") or _wanted(call, "residual") else None
    dweight, dbias = _wanted(call, "weight"), _wanted(call, "bias")
    plan = rms_norm.BackwardPlan(card(call.device_id), _rms_norm(call), dweight is not None, dbias is not None)
    allocators = [*(allocator(call, spec) for spec in (dx, dweight, dbias)), workspace(call, plan.workspace_bytes)]
    stream = stream_reader(call)

    def backward(
        grad: Tensor, x: Tensor, weight: Maybe, epsilon: float, bias: Maybe = None, total_grad: Maybe = None
    ) -> Any:
        results = [new() for new in allocators]
        plan.run(stream(), *addresses(grad, x, weight, total_grad, *results))
        return results[: 2 if bias is None else 3]

    return backward


def _masked(call: nd.Call) -> masks.Masked:
    mask, padding = (
        masks.Mask(*call.inputs[name][:2]) if name in call.inputs else None for name in ("mask", "padding_mask")
    )
    options = call.options["causal"], call.options.get("scale", 1.0)
    return masks.Masked(call.op == "masked_softmax", call.inputs["scores"].shape, call.dtype, mask, padding, *options)


def _masks_forward(call: nd.Call) -> Function:
    launch, stream = masks.plan_forward(card(call.device_id), _masked(call)), stream_reader(call)
    new_y = allocator(call, call.outputs["y"])

    def forward(scores: Tensor, mask: Maybe, scale: float = 1.0, padding_mask: Maybe = None) -> Maybe:
        y = new_y()
        launch(stream(), *addresses(scores, mask, padding_mask, None, y, None))
        return y

    return forward


def _masks_backward(call: nd.Call) -> Function:
    plan, stream = (
        masks.BackwardPlan(card(call.device_id), _masked(call), call.options["mask_grad"]),
        stream_reader(call),
    )
    allocators = [
        *(allocator(call, _wanted(call, name)) for name in ("scores", "mask")),
        workspace(call, plan.workspace_bytes),
    ]

    def run(grad: Tensor, mask: Maybe, padding_mask: Maybe = None, y: Maybe = None) -> Any:
        results = [new() for new in allocators]
        plan.run(stream(), *addresses(grad, mask, padding_mask, y, *results))
        return results[:2]

    return run if call.op == "mask_add" else lambda grad, y, scale, mask=None: run(grad, None, None, y)


def _batch_norm(call: nd.Call) -> batch_norm.BatchNorm:
    shape = call.inputs["x"].shape
    axis = len(shape) - 1 if call.options["channels_last"] else 1
    options = {name: call.options[name] for name in ("epsilon", "count") if name in call.options}
    vectors = {name: spec.dtype for name, spec in call.inputs.items()}
    sizes = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    return batch_norm.BatchNorm(*sizes, call.dtype, vectors=vectors, **options)


def _sums(call: nd.Call) -> Function:
    plan, stream = batch_norm.SumsPlan(card(call.device_id), _batch_norm(call)), stream_reader(call)
    allocators = [*(allocator(call, spec) for spec in call.outputs.values()), workspace(call, plan.workspace_bytes)]

    def sums(x: Tensor, grad: Maybe = None, mean: Maybe = None, variance: Maybe = None, epsilon: float = 0.0) -> Any:
        results = [new() for new in allocators]
        plan.run(stream(), *addresses(x, grad, mean, variance, *results))
        return results[0], results[1]

    return sums


def _map(call: nd.Call) -> Function:
    is_backward = "dx" in call.outputs
    launch, stream = batch_norm.plan_map(card(call.device_id), _batch_norm(call), is_backward), stream_reader(call)
    new_result = allocator(call, *call.outputs.values())

    def run(*tensors: Maybe) -> Maybe:
        result = new_result()
        launch(stream(), *addresses(*tensors, result))
        return result

    if is_backward:
        return lambda x, grad, mean, variance, weight, dweight, dbias, epsilon, count: run(
            x, grad, mean, variance, weight, None, dweight, dbias
        )
    return lambda x, mean, variance, weight, bias, epsilon: run(x, None, mean, variance, weight, bias, None, None)


def _supports(call: nd.Call) -> nd.Refusal | None:
    tensors = {**call.inputs, **call.outputs}
    if any(spec.dtype == "float64" for name, spec in tensors.items() if name != "padding_mask"):
        return nd.Refusal("it computes in float32, and the call has a float64 tensor")
    if "mask" in tensors and len(masks.merged_axes(tensors["y"].shape[:-1], tensors["mask"].shape)) > masks.MOST_AXES:
        return nd.Refusal(f"the mask's axes change between broadcasting and not more than {masks.MOST_AXES - 1} times")
    return None


_MASK_FEATURES = ["no_mask", "select_mask", "mixed_dtypes", "padding_mask", "causal", "mask_grad"]
_RMS_NORM_FEATURES = ["bias", "residual", "no_weight", "mixed_dtypes", "weight_offset", "round_to", "out_dtype"]
_OPS: dict[str, tuple[Function, Function | None, list[str]]] = {
    "rms_norm": (_rms_norm_forward, _rms_norm_backward, _RMS_NORM_FEATURES),
    "mask_add": (_masks_forward, _masks_backward, _MASK_FEATURES),
    "masked_softmax": (_masks_forward, _masks_backward, _MASK_FEATURES),
    "batch_norm.moments": (_sums, None, ["channels_last"]),
    "batch_norm.normalise": (_map, None, ["channels_last", "mixed_dtypes", "no_weight", "no_bias"]),
    "batch_norm.sums": (_sums, None, ["channels_last", "mixed_dtypes"]),
    "batch_norm.input_gradient": (_map, None, ["channels_last", "mixed_dtypes", "no_weight", "global_stats"]),
}


def kernels(backend: str, device: str) -> Iterator[nd.Kernel]:
    kernel = functools.partial(
        nd.Kernel,
        backend=backend,
        devices=[device],
        dtypes=DTYPES,
        supports=_supports,
        priority=PRIORITY,
        tested_on=TESTED_ON,
    )
    for op, (forward, backward, features) in _OPS.items():
        yield kernel(op, forward=forward, backward=backward, features=["prepare", *features])
