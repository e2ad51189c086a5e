"""What PaddleNLP's `scaled_dot_product_attention` functions compute without flash attention, through `attention`.

Each takes the arguments of the one that it replaces, in their order, since `recompute` passes them all by position.
"""

import math
from typing import Any, TypeAlias

import paddle
from paddle import Tensor

from normdispatch.dispatch.dtypes import compute_dtype
from normdispatch.ops.attention import attention
from normdispatch.ops.primitives import cast, dtypes_of

Attended: TypeAlias = Tensor | tuple[Tensor, Tensor]


def llama(
    query: Tensor,
    config: Any,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    output_attentions: bool,
    alibi: Tensor | None = None,
    attn_mask_startend_row_indices: Tensor | None = None,
    sequence_parallel: bool = False,
    reshard_layer: None = None,
    npu_is_casual: bool = False,
) -> Attended:
    return _attend(query, key, value, mask, alibi, 0.0, sequence_parallel, output_attentions)


def qwen2(
    query: Tensor,
    config: Any,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    output_attentions: bool,
    attn_mask_startend_row_indices: Tensor | None = None,
    training: bool = True,
    sequence_parallel: bool = False,
) -> Attended:
    dropout = config.attention_dropout if training else 0.0
    return _attend(query, key, value, mask, None, dropout, sequence_parallel, output_attentions)


def gemma(
    query: Tensor,
    config: Any,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    output_attentions: bool,
    alibi: Tensor | None = None,
    sequence_parallel: bool = False,
    reshard_layer: None = None,
    attn_dropout_prob: float = 0.0,
    trainer_mode: bool = False,
) -> Attended:
    dropout = attn_dropout_prob if trainer_mode else 0.0
    return _attend(query, key, value, mask, alibi, dropout, sequence_parallel, output_attentions)


def mixtral(
    query: Tensor,
    config: Any,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    output_attentions: bool,
    training: bool = True,
    sequence_parallel: bool = False,
) -> Attended:
    dropout = config.attention_dropout if training else 0.0
    return _attend(query, key, value, mask, None, dropout, sequence_parallel, output_attentions)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    alibi: Tensor | None,
    dropout: float,
    sequence_parallel: bool,
    output_attentions: bool,
) -> Attended:
    batch, queries, heads, dim = query.shape
    keys = key.shape[1]
    causal = mask is None and queries == keys
    if mask is None and not causal:
        # The stock triangle starts at the first key, where `causal` would end at the last.
        mask = paddle.full([1, 1, queries, keys], -math.inf, "float32").triu(1)
    elif mask is not None and mask.shape != [batch, 1, queries, keys]:
        mask = mask.reshape([batch, 1, queries, keys])
    if alibi is not None:
        mask = _plus(alibi.reshape([batch, heads, 1, -1]), mask)

    result = attention(query, key, value, mask, causal=causal, dropout=dropout, return_weights=bool(output_attentions))
    shape = [batch * queries, heads * dim] if sequence_parallel else [batch, queries, heads * dim]
    return (result[0].reshape(shape), result[1]) if isinstance(result, tuple) else result.reshape(shape)


def _plus(alibi: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return alibi
    wide = compute_dtype(*dtypes_of(alibi, mask))
    return cast(alibi, wide) + cast(mask, wide)
