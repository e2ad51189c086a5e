"""The kernels of batch norm's local steps. The order of fields and tensors is that of batch_norm.hpp."""

from __future__ import annotations

import normdispatch as nd
from normdispatch.kit import channel_sizes

from .library import Function, Ops, bind

_MAPPED = ("x", "grad", "mean", "variance", "weight", "bias", "dweight", "dbias")


def _bind(call: nd.Call, name: str, inputs: tuple[str, ...]) -> Function:
    fields = [*channel_sizes(call), float(call.options.get("epsilon", 0)), float(call.options.get("count", 1))]
    return bind(call, name, fields, [call.inputs.get(name) for name in inputs], list(call.outputs.values()))


def _prepare_moments(call: nd.Call) -> Function:
    launch = _bind(call, "batch_norm_moments", ("x",))
    return lambda x: tuple(launch(x))


def _prepare_sums(call: nd.Call) -> Function:
    launch = _bind(call, "batch_norm_sums", _MAPPED[:4])
    return lambda x, grad, mean, variance, epsilon: tuple(launch(x, grad, mean, variance))


def _prepare_normalise(call: nd.Call) -> Function:
    launch = _bind(call, "batch_norm_map", _MAPPED)
    return lambda x, mean, variance, weight, bias, epsilon: launch(x, None, mean, variance, weight, bias, None, None)[0]


def _prepare_input_gradient(call: nd.Call) -> Function:
    launch = _bind(call, "batch_norm_map", _MAPPED)
    return lambda x, grad, mean, variance, weight, dweight, dbias, epsilon, count: launch(
        x, grad, mean, variance, weight, None, dweight, dbias
    )[0]


_ALWAYS = ["channels_last", "mixed_dtypes"]
OPS: Ops = {
    "batch_norm.moments": (_prepare_moments, None, ["channels_last"]),
    "batch_norm.normalise": (_prepare_normalise, None, [*_ALWAYS, "no_weight", "no_bias"]),
    "batch_norm.sums": (_prepare_sums, None, _ALWAYS),
    "batch_norm.input_gradient": (_prepare_input_gradient, None, [*_ALWAYS, "no_weight", "global_stats"]),
}
