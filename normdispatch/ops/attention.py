"""Attention, as two guarded products around a masked softmax."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from normdispatch._paddle import tensors as storage
from normdispatch._paddle.devices import Device, call_isolated, is_grad_enabled
from normdispatch._paddle.tensors import fingerprint, tensor_dtype, zeros
from normdispatch._paddle.tracing import hidden_from_tracers
from normdispatch.autograd.copies import swap_axes
from normdispatch.autograd.empty import zero_results
from normdispatch.dispatch.arguments import SYMBOLIC, check_tensor, common_device
from normdispatch.dispatch.contract import TensorSpec
from normdispatch.dispatch.explain import made_of_steps
from normdispatch.dispatch.health import put_bounded
from normdispatch.dispatch.plan import dispatch
from normdispatch.dtypes import compute_dtype
from normdispatch.ops.checks import check_floats, finite_number, flag, same_shape
from normdispatch.ops.masks.op import masked_softmax
from normdispatch.ops.matmul.op import MATMUL
from normdispatch.ops.primitives import cast, sizes

Weigh = Callable[[Tensor], Tensor]  # It turns scores into weights.

_NAMES = ("query", "key", "value", "mask", "padding_mask")


@made_of_steps(3)
@hidden_from_tracers
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    padding_mask: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    dropout: float = 0.0,
    training: bool = True,
    return_weights: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """softmax(query @ key.T * scale + mask) @ value, in float32 or wider. A query that sees no key gives zeros.

    Args:
        query: [batch, queries, heads, dim].
        key, value: [batch, keys, key_heads, dim], where key_heads divides heads. The value may have a dim of its own.
        mask, padding_mask, causal: As in `mask_add`, for scores of shape [batch, heads, queries, keys].
        scale: By default 1 / sqrt(dim).
        dropout: The share of the weights to drop while `training`.
        return_weights: Return (output, weights), with the weights as applied: [batch, heads, queries, keys].
    """
    tensors = query, key, value, mask, padding_mask
    signature = fingerprint(tensors) if paddle.in_dynamic_mode() else None
    layout = _layouts.get(signature)
    if layout is None:
        layout = _checked(tensors)
        if signature is not None:
            put_bounded(_layouts, signature, layout)
    if type(dropout) is not float or dropout or type(training) is not bool or type(return_weights) is not bool:
        _check_options(dropout, training, return_weights)

    def weigh(scores: Tensor) -> Tensor:
        factor = layout.default_scale if scale is None else scale
        weights = masked_softmax(scores, mask, padding_mask=padding_mask, causal=causal, scale=factor)
        return paddle.nn.functional.dropout(weights, float(dropout)) if dropout and training else weights

    def run() -> Tensor | tuple[Tensor, Tensor]:
        output, weights = layout.attend(query, key, value, weigh, layout)
        output = cast(output, layout.dtype)
        return (output, cast(weights, layout.dtype)) if return_weights else output

    return call_isolated(layout.device, is_grad_enabled(), run)


class _Layout(NamedTuple):
    """What is known once the tensors have been checked."""

    device: Device
    dtype: str
    wide: str
    default_scale: float
    attend: Callable[..., tuple[Tensor, Tensor]]


# They are kept by fingerprint, because in decoding the checks would cost more than the softmax.
_layouts: dict[Hashable, _Layout] = {}


def _attend(query: Tensor, key: Tensor, value: Tensor, weigh: Weigh, layout: _Layout) -> tuple[Tensor, Tensor]:
    swap, reshape = (_swap_traced, paddle.reshape) if layout.device is SYMBOLIC else (swap_axes, storage.reshape)
    query, key, value = [cast(swap(tensor, 1), layout.wide) for tensor in (query, key, value)]
    if query.shape[1] == key.shape[1]:
        weights = weigh(dispatch(MATMUL, (query, key), (True,)))
        return swap(dispatch(MATMUL, (weights, value), (False,)), 1), weights

    # The query heads that share a key head become further rows of one product, so that no key is repeated.
    (batch, heads, queries, dim), (_, key_heads, keys, value_dim) = sizes(query), sizes(value)
    scores = dispatch(MATMUL, (reshape(query, [batch, key_heads, -1, dim]), key), (True,))
    weights = weigh(reshape(scores, [batch, heads, queries, keys]))
    output = dispatch(MATMUL, (reshape(weights, [batch, key_heads, -1, keys]), value), (False,))
    return swap(reshape(output, [batch, heads, queries, value_dim]), 1), weights


def _swap_traced(tensor: Tensor, first: int) -> Tensor:
    return paddle.moveaxis(tensor, first, first + 1)


def _attend_to_nothing(
    query: Tensor, key: Tensor, value: Tensor, weigh: Weigh, layout: _Layout
) -> tuple[Tensor, Tensor]:
    """Paddle reads a 0 in a reshape as "keep this axis", so empty tensors cannot take the usual way."""
    (batch, queries, heads, _), (_, keys, _, value_dim) = query.shape, value.shape
    weights = weigh(zeros([batch, heads, queries, keys], "float32", layout.device.place))
    inputs = {"query": query, "key": key, "value": value, "weights": weights}
    return zero_results({"y": ((batch, queries, heads, value_dim), layout.dtype)}, layout.device, inputs)["y"], weights


def _check_options(dropout: float, training: bool, return_weights: bool) -> None:
    if not 0 <= finite_number(dropout, "dropout") <= 1:
        raise ValueError(f"dropout must be from 0 to 1, not {dropout}")
    flag(training, "training")
    flag(return_weights, "return_weights")


def _checked(tensors: tuple[Any, ...]) -> _Layout:
    named = {name: t for name, t in zip(_NAMES, tensors, strict=True) if t is not None or name in _NAMES[:3]}
    for name, tensor in named.items():
        check_tensor(name, tensor)
    specs = {name: TensorSpec(tuple(t.shape), tensor_dtype(t)) for name, t in named.items() if name in _NAMES[:3]}
    check_floats(specs)
    _check_shapes(specs)
    device, query = common_device(named), specs["query"]
    is_empty = device is not SYMBOLIC and any(spec.size == 0 for spec in specs.values())
    wide = compute_dtype(*(spec.dtype for spec in specs.values()))
    return _Layout(
        device, query.dtype, wide, 1 / math.sqrt(query.shape[3]), _attend_to_nothing if is_empty else _attend
    )


def _check_shapes(specs: Mapping[str, TensorSpec]) -> None:
    for name, spec in specs.items():
        if len(spec.shape) != 4:
            raise ValueError(f"{name} must be [batch, sequence, heads, dim], but has shape {list(spec.shape)}")
    query, key, value = (spec.shape for spec in specs.values())
    if not same_shape((query[0], query[3]), (key[0], key[3])):
        raise ValueError(f"key of shape {list(key)} must have the batch and dim of query, of shape {list(query)}")
    if not same_shape(key[:3], value[:3]):
        raise ValueError(f"value of shape {list(value)} must have the batch, keys and heads of key, {list(key)}")
    if -1 in (query[2], query[3], key[2]):
        raise ValueError("the heads and dim of query and key must be known when the graph is traced")
    if query[2] != key[2] and (key[2] == 0 or query[2] % key[2]):
        raise ValueError(f"the {key[2]} heads of key must divide the {query[2]} heads of query")
    if query[3] == 0:
        raise ValueError("query must have a dim of at least 1")
