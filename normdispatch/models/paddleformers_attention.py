"""The adapter for the attention classes of PaddleFormers 1.2.0."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any

import paddle
from paddle import Tensor

from normdispatch.models.attention import AttentionAdapter
from normdispatch.models.rebinding import Forward, is_defined_in, snapshot, uses_name, with_globals
from normdispatch.nn.class_swap import LayerClass
from normdispatch.ops.attention.op import attention

_REGISTRY = "ALL_ATTENTION_FUNCTIONS"
_EAGER_MODULE = "paddleformers.nn.attention.eager_attention"
_SWAP_HEADS_AND_SEQUENCE = [0, 2, 1, 3]
_BETWEEN_LAYER_AND_CALLER = "normdispatch.", "paddle.nn.layer.layers"
# PaddleFormers hands some layers straight to `recompute`, whose second call no longer has the library above it.
_CALLERS_THAT_DROP_WEIGHTS = "paddleformers.", "paddle.distributed.fleet.recompute."


@dataclass(frozen=True)
class RegistryAdapter(AttentionAdapter):
    """The layer looks its attention function up by name in a registry.

    It does so in `forward`, or, if `is_bound`, in the `attn_func` that it bound when it was built.
    """

    is_bound: bool

    description = "nd.attention, except for attention sinks and implementations other than eager"

    def reason_for_stock(self, layer: paddle.nn.Layer, base: LayerClass) -> str | None:
        if self.is_bound and not uses_name(layer.attn_func, _REGISTRY):
            return "other code has replaced its attention function"
        name = vars(layer).get("attn_implementation") or layer.config._attn_implementation
        if name != "eager":
            return f"its attention implementation is {name!r}"
        return "it has attention sinks" if layer._parameters.get("sinks") is not None else None

    def adapt(self, stock: Forward) -> Forward:
        names = list(inspect.signature(stock).parameters)[1:]

        def forward(layer: paddle.nn.Layer, *arguments: Any, **keywords: Any) -> Any:
            wants_weights = _wants_weights(layer, dict(zip(names, arguments, strict=False), **keywords))
            if not self.is_bound:
                return _with_our_registry(stock, wants_weights)(layer, *arguments, **keywords)
            attend = _with_our_registry(layer.attn_func, wants_weights)
            return stock(snapshot(layer, attn_func=attend), *arguments, **keywords)

        return forward


def _wants_weights(layer: paddle.nn.Layer, arguments: Mapping[str, Any]) -> bool:
    """Many layers always return their weights, which rules the fused kernel out, and PaddleFormers then drops them."""
    if arguments.get("output_attentions") or vars(layer.config).get("output_attentions") or layer._forward_post_hooks:
        return True
    frame: FrameType | None = sys._getframe()
    while frame and (module := frame.f_globals.get("__name__", "")).startswith(_BETWEEN_LAYER_AND_CALLER):
        frame = frame.f_back
    return not module.startswith(_CALLERS_THAT_DROP_WEIGHTS)


def find_adapter(layer: paddle.nn.Layer, cls: LayerClass) -> AttentionAdapter | None:
    """Return the adapter for the `forward` that `cls` itself defines, if it is PaddleFormers' and uses the registry."""
    if not cls.__module__.startswith("paddleformers."):
        return None
    forward = vars(cls).get("forward")
    if uses_name(forward, _REGISTRY):
        return RegistryAdapter(is_bound=False)
    if uses_name(forward, "attn_func") and uses_name(vars(layer).get("attn_func"), _REGISTRY):
        return RegistryAdapter(is_bound=True)
    return None


@functools.cache
def _with_our_registry(function: Forward, wants_weights: bool) -> Forward:
    return with_globals(function, **{_REGISTRY: _Registry(function.__globals__, wants_weights)})


@dataclass(frozen=True)
class _Registry:
    """This reads the module's registry, but gives our function in place of the stock eager one."""

    module: Mapping[str, Any]
    wants_weights: bool

    def __getitem__(self, name: str) -> Any:
        function = self.module[_REGISTRY][name]
        is_stock = is_defined_in(function, _EAGER_MODULE)
        return functools.partial(_eager, function, self.wants_weights) if is_stock else function


def _eager(
    stock: Callable[..., tuple[Tensor, Tensor]],
    wants_weights: bool,
    /,
    module: paddle.nn.Layer,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    sink: Tensor | None = None,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """The inputs are [batch, heads, sequence, dim]. `is_causal` only says how to read a sparse mask."""
    if sink is not None:
        return stock(module, query, key, value, attention_mask, dropout, sink, scaling, is_causal, **options)
    mask, sparse_mask = attention_mask, options.get("attn_mask_startend_row_indices")
    if mask is None and sparse_mask is not None:
        mask = stock.__globals__["_gen_from_sparse_attn_mask_indices"](sparse_mask, query.dtype, is_causal)
    if mask is not None and mask.shape[-1] > key.shape[2]:
        mask = mask[..., : key.shape[2]]
    query, key, value = (tensor.transpose(_SWAP_HEADS_AND_SEQUENCE) for tensor in (query, key, value))
    result = attention(
        query, key, value, mask, scale=scaling, dropout=dropout, training=module.training, return_weights=wants_weights
    )
    output, weights = result if isinstance(result, tuple) else (result, None)
    return output.flatten(2), weights
