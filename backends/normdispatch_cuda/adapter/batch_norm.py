"""The kernels of batch norm's local steps."""

from __future__ import annotations

from typing import Any

from paddle import Tensor

import normdispatch as nd
from normdispatch.kit import addresses, allocator, channel_sizes, stream_reader

from .. import batch_norm
from ..driver import open_gpu
from .common import Function, Maybe, Ops, workspace


def _described(call: nd.Call) -> batch_norm.BatchNorm:
    options = {name: call.options[name] for name in ("epsilon", "count") if name in call.options}
    vectors = {name: spec.dtype for name, spec in call.inputs.items()}
    return batch_norm.BatchNorm(*channel_sizes(call), call.dtype, vectors=vectors, **options)


def _prepare_sums(call: nd.Call) -> Function:
    plan, stream = batch_norm.SumsPlan(open_gpu(call.device_id), _described(call)), stream_reader(call)
    allocators = [*(allocator(call, spec) for spec in call.outputs.values()), workspace(call, plan.workspace_bytes)]

    def sums(x: Tensor, grad: Maybe = None, mean: Maybe = None, variance: Maybe = None, epsilon: float = 0.0) -> Any:
        results = [new() for new in allocators]
        plan.run(stream(), *addresses(x, grad, mean, variance, *results))
        return results[0], results[1]

    return sums


def _prepare_map(call: nd.Call) -> Function:
    is_backward = "dx" in call.outputs
    launch, stream = batch_norm.plan_map(open_gpu(call.device_id), _described(call), is_backward), stream_reader(call)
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


OPS: Ops = {
    "batch_norm.moments": (_prepare_sums, None, ["channels_last"]),
    "batch_norm.normalise": (_prepare_map, None, ["channels_last", "mixed_dtypes", "no_weight", "no_bias"]),
    "batch_norm.sums": (_prepare_sums, None, ["channels_last", "mixed_dtypes"]),
    "batch_norm.input_gradient": (_prepare_map, None, ["channels_last", "mixed_dtypes", "no_weight", "global_stats"]),
}
