"""Attention, as two guarded products around a masked softmax."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

import paddle
from paddle import Tensor

from normdispatch.dispatch.arguments import SYMBOLIC, check_tensor, common_device
from normdispatch.dispatch.contract import TensorSpec
from normdispatch.dispatch.device import Device
from normdispatch.dispatch.dispatcher import dispatch
from normdispatch.dispatch.dtypes import compute_dtype
from normdispatch.dispatch.empty import empty_outputs
from normdispatch.dispatch.explanation import made_of_steps
from normdispatch.dispatch.paddle_private import is_grad_enabled, tensor_dtype
from normdispatch.dispatch.tensors import zeros
from normdispatch.dispatch.tracing import hidden_from_tracers
from normdispatch.ops.checks import check_floats, finite_number, flag, same_shape
from normdispatch.ops.layout import swap_axes
from normdispatch.ops.masks.functional import masked_softmax
from normdispatch.ops.matmul.definition import MATMUL
from normdispatch.ops.primitives import cast, sizes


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
    operands = {"query": query, "key": key, "value": value}
    masks = {name: given for name, given in (("mask", mask), ("padding_mask", padding_mask)) if given is not None}
    specs = _checked(operands, masks)
    device = common_device(operands | masks)
    if not 0 <= finite_number(dropout, "dropout") <= 1:
        raise ValueError(f"dropout must be from 0 to 1, not {dropout}")
    dropout = float(dropout) if flag(training, "training") else 0.0
    return_weights = flag(return_weights, "return_weights")
    if scale is None:
        scale = 1 / math.sqrt(specs["query"].shape[-1])

    def weigh(scores: Tensor) -> Tensor:
        weights = masked_softmax(scores, mask, padding_mask=padding_mask, causal=causal, scale=scale)
        return paddle.nn.functional.dropout(weights, dropout) if dropout else weights

    dtype = specs["query"].dtype
    with device.isolated(is_grad_enabled()):
        if device is not SYMBOLIC and any(spec.size == 0 for spec in specs.values()):
            output, weights = _attend_to_nothing(operands, weigh, device)
        else:
            output, weights = _attend(query, key, value, weigh, compute_dtype(*(s.dtype for s in specs.values())))
        return (cast(output, dtype), cast(weights, dtype)) if return_weights else cast(output, dtype)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, weigh: Callable[[Tensor], Tensor], wide: str
) -> tuple[Tensor, Tensor]:
    batch, queries, heads, dim = sizes(query)
    _, keys, key_heads, value_dim = sizes(value)
    is_grouped = query.shape[2] != key.shape[2]

    # The query heads that share a key head become further rows of one product, so that no key is repeated.
    def grouped(tensor: Tensor, width: int) -> Tensor:
        return tensor.reshape([batch, key_heads, -1, width]) if is_grouped else tensor

    def ungrouped(tensor: Tensor, width: int) -> Tensor:
        return tensor.reshape([batch, heads, queries, width]) if is_grouped else tensor

    query, key, value = (cast(swap_axes(tensor, 1), wide) for tensor in (query, key, value))
    weights = weigh(ungrouped(dispatch(MATMUL, (grouped(query, dim), key), (True,)), keys))
    output = ungrouped(dispatch(MATMUL, (grouped(weights, keys), value), (False,)), value_dim)
    return swap_axes(output, 1), weights


def _attend_to_nothing(
    operands: Mapping[str, Tensor], weigh: Callable[[Tensor], Tensor], device: Device
) -> tuple[Tensor, Tensor]:
    """Paddle reads a 0 in a reshape as "keep this axis", so empty tensors cannot take the usual way."""
    (batch, queries, heads, _), (_, keys, _, value_dim) = operands["query"].shape, operands["value"].shape
    weights = weigh(zeros([batch, heads, queries, keys], "float32", device.place))
    spec = TensorSpec((batch, queries, heads, value_dim), tensor_dtype(operands["query"]))
    return empty_outputs({"y": spec}, device, {**operands, "weights": weights})["y"], weights


def _checked(operands: Mapping[str, Tensor], masks: Mapping[str, Tensor]) -> dict[str, TensorSpec]:
    for name, tensor in (*operands.items(), *masks.items()):
        check_tensor(name, tensor)
    specs = {name: TensorSpec(tuple(tensor.shape), tensor_dtype(tensor)) for name, tensor in operands.items()}
    check_floats(specs)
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
    return specs
