"""The ways into the attention classes of PaddleNLP 3.0.0b4, by module and class name. Subclasses need no entry."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import paddle
from paddle import Tensor

from normdispatch.models.attention import paddlenlp_functions as functions
from normdispatch.models.attention.seam import Seam
from normdispatch.models.rebinding import Forward, StandIn, is_defined_in, snapshot, with_globals
from normdispatch.nn.class_swap import LayerClass
from normdispatch.ops.attention import attention

_FUNCTION = "scaled_dot_product_attention"
_FLASH = "use_flash_attention is set"


def _not_repeated(states: Tensor, repeats: int) -> Tensor:
    """For `repeat_kv`: `attention` takes grouped heads as they are."""
    return states


@dataclass(frozen=True)
class FunctionSeam(Seam):
    """The class calls a function of its module: by name, or as the `attn_func` that it bound when it was built."""

    attend: Callable[..., functions.Attended]
    is_bound: bool

    @property
    def description(self) -> str:
        return "nd.attention, except for flash attention, context parallel and reshard"

    def bypass(self, layer: paddle.nn.Layer, base: LayerClass) -> str | None:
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

    def route(self, stock: Forward) -> Forward:
        rebound = with_globals(stock, repeat_kv=_not_repeated, **{_FUNCTION: self.attend})
        if not self.is_bound:
            return rebound

        def forward(layer: paddle.nn.Layer, *arguments: Any, **keywords: Any) -> Any:
            return rebound(snapshot(layer, attn_func=self.attend), *arguments, **keywords)

        return forward


@dataclass(frozen=True)
class MistralSeam(Seam):
    """Mistral's arithmetic is inline, but its flash branch is one call. So take that branch, and answer the call."""

    @property
    def description(self) -> str:
        return "nd.attention, except for flash attention"

    def bypass(self, layer: paddle.nn.Layer, base: LayerClass) -> str | None:
        return _FLASH if layer.config.use_flash_attention else None

    def route(self, stock: Forward) -> Forward:
        rebound = with_globals(stock, repeat_kv=_not_repeated, F=SimpleNamespace(**{_FUNCTION: _answer}))
        signature = inspect.signature(stock)

        def forward(layer: paddle.nn.Layer, *arguments: Any, **keywords: Any) -> Any:
            as_if_flash = snapshot(layer, config=StandIn(layer.config, use_flash_attention=True))
            given = signature.bind(as_if_flash, *arguments, **keywords).arguments
            request = _Request(given.pop("attention_mask", None), bool(given.pop("output_attentions", False)))
            output, _, cache = rebound(**given, attention_mask=request)
            return output, request.weights, cache

        return forward


@dataclass
class _Request:
    """Travels in place of the mask, to bring back the weights that the flash branch cannot return."""

    mask: Tensor | None
    wants_weights: bool
    weights: Tensor | None = None


def _answer(query: Tensor, key: Tensor, value: Tensor, attn_mask: _Request, is_causal: bool) -> Tensor:
    """Unlike flash attention, the inline arithmetic is not causal without a mask."""
    result = attention(query, key, value, attn_mask.mask, return_weights=attn_mask.wants_weights)
    if isinstance(result, tuple):
        result, attn_mask.weights = result
    return result


_MODELS = "paddlenlp.transformers"

TABLE: dict[str, Seam] = {
    f"{_MODELS}.gemma.modeling.GemmaAttention": FunctionSeam(functions.gemma, is_bound=False),
    f"{_MODELS}.llama.modeling.LlamaAttention": FunctionSeam(functions.llama, is_bound=True),
    f"{_MODELS}.mistral.modeling.MistralAttention": MistralSeam(),
    f"{_MODELS}.mixtral.modeling.MixtralAttention": FunctionSeam(functions.mixtral, is_bound=False),
    f"{_MODELS}.qwen2.modeling.Qwen2Attention": FunctionSeam(functions.qwen2, is_bound=True),
    f"{_MODELS}.qwen2_moe.modeling.Qwen2MoeAttention": FunctionSeam(functions.qwen2, is_bound=True),
}
