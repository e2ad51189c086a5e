"""Adapters for the attention classes of PaddleNLP 3.0.0b4."""

import functools
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, TypeAlias

import paddle
from paddle import Tensor

from normdispatch.dtypes import compute_dtype
from normdispatch.models.attention import AttentionAdapter
from normdispatch.models.decisions import full_name
from normdispatch.models.rebinding import Forward, Proxy, is_defined_in, snapshot, with_globals
from normdispatch.nn.class_swap import LayerClass
from normdispatch.ops.attention.op import attention
from normdispatch.ops.primitives import cast, dtypes_of

Attended: TypeAlias = Tensor | tuple[Tensor, Tensor]

_FUNCTION = "scaled_dot_product_attention"
_FLASH = "use_flash_attention is set"


def _not_repeated(states: Tensor, repeats: int) -> Tensor:
    """This replaces `repeat_kv`, because `attention` takes grouped heads as they are."""
    return states


@dataclass(frozen=True)
class FunctionAdapter(AttentionAdapter):
    """The class calls a function of its module: by name, or as the `attn_func` that it bound when it was built."""

    attend: Callable[..., Attended]
    is_bound: bool

    description = "nd.attention, except for flash attention, context parallel and reshard"

    def reason_for_stock(self, layer: paddle.nn.Layer, base: LayerClass) -> str | None:
        config = layer.config
        if config.use_flash_attention:
            return _FLASH
        if vars(config).get("context_parallel_degree", 1) > 1:
            return "context parallel is on"
        if vars(layer).get("reshard_layer") is not None or "reshard_layer" in layer._sub_layers:
            return "it reshards"
        function = layer.attn_func if self.is_bound else base.forward.__globals__.get(_FUNCTION)
        if not is_defined_in(function.func if type(function) is functools.partial else function, base.__module__):
            return "other code has replaced its attention function"
        return None

    def adapt(self, stock: Forward) -> Forward:
        rebound = with_globals(stock, repeat_kv=_not_repeated, **{_FUNCTION: self.attend})
        if not self.is_bound:
            return rebound

        def forward(layer: paddle.nn.Layer, *arguments: Any, **keywords: Any) -> Any:
            return rebound(snapshot(layer, attn_func=self.attend), *arguments, **keywords)

        return forward


@dataclass(frozen=True)
class MistralAdapter(AttentionAdapter):
    """Mistral's arithmetic is inline, but its flash branch is one call. So we take that branch and replace the call."""

    description = "nd.attention, except for flash attention"

    def reason_for_stock(self, layer: paddle.nn.Layer, base: LayerClass) -> str | None:
        return _FLASH if layer.config.use_flash_attention else None

    def adapt(self, stock: Forward) -> Forward:
        rebound = with_globals(stock, repeat_kv=_not_repeated, F=SimpleNamespace(**{_FUNCTION: _mistral}))
        signature = inspect.signature(stock)

        def forward(layer: paddle.nn.Layer, *arguments: Any, **keywords: Any) -> Any:
            as_if_flash = snapshot(layer, config=Proxy(layer.config, use_flash_attention=True))
            given = signature.bind(as_if_flash, *arguments, **keywords).arguments
            carried = _MaskAndWeights(given.pop("attention_mask", None), bool(given.pop("output_attentions", False)))
            output, _, cache = rebound(**given, attention_mask=carried)
            return output, carried.weights, cache

        return forward


@dataclass
class _MaskAndWeights:
    """This is passed in place of the mask, to bring back the weights that the flash branch cannot return."""

    mask: Tensor | None
    wants_weights: bool
    weights: Tensor | None = None


def _mistral(query: Tensor, key: Tensor, value: Tensor, attn_mask: _MaskAndWeights, is_causal: bool) -> Tensor:
    """Unlike flash attention, the inline arithmetic is not causal without a mask."""
    result = attention(query, key, value, attn_mask.mask, return_weights=attn_mask.wants_weights)
    if isinstance(result, tuple):
        result, attn_mask.weights = result
    return result


# The next four functions replace a family's `scaled_dot_product_attention`. Each takes the same arguments in the same
# order, because `recompute` passes them all by position.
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
        alibi = alibi.reshape([batch, heads, 1, -1])
        wide = compute_dtype(*dtypes_of(alibi, mask))
        mask = alibi if mask is None else cast(alibi, wide) + cast(mask, wide)

    result = attention(query, key, value, mask, causal=causal, dropout=dropout, return_weights=bool(output_attentions))
    shape = [batch * queries, heads * dim] if sequence_parallel else [batch, queries, heads * dim]
    return (result[0].reshape(shape), result[1]) if isinstance(result, tuple) else result.reshape(shape)


_MODELS = "paddlenlp.transformers"

ATTENTION: dict[str, AttentionAdapter] = {
    f"{_MODELS}.gemma.modeling.GemmaAttention": FunctionAdapter(gemma, is_bound=False),
    f"{_MODELS}.llama.modeling.LlamaAttention": FunctionAdapter(llama, is_bound=True),
    f"{_MODELS}.mistral.modeling.MistralAttention": MistralAdapter(),
    f"{_MODELS}.mixtral.modeling.MixtralAttention": FunctionAdapter(mixtral, is_bound=False),
    f"{_MODELS}.qwen2.modeling.Qwen2Attention": FunctionAdapter(qwen2, is_bound=True),
    f"{_MODELS}.qwen2_moe.modeling.Qwen2MoeAttention": FunctionAdapter(qwen2, is_bound=True),
}


def find_adapter(layer: paddle.nn.Layer, cls: LayerClass) -> AttentionAdapter | None:
    return ATTENTION.get(full_name(cls))
