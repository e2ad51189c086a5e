"""Adapters for the attention of PaddleNLP's Llama-like families."""

import functools
import inspect
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import paddle
from paddle import Tensor

from normdispatch.dtypes import compute_dtype
from normdispatch.models import attention_trial as trial
from normdispatch.models.attention import AttentionAdapter
from normdispatch.models.decisions import full_name
from normdispatch.models.rebinding import (
    Forward,
    Proxy,
    called_like,
    is_defined_in,
    snapshot,
    takes_arguments_of,
    uses_name,
    with_globals,
)
from normdispatch.nn.class_swap import LayerClass
from normdispatch.ops.attention.op import attention
from normdispatch.ops.primitives import cast, dtypes_of

_FUNCTION = "scaled_dot_product_attention"
_CAUSAL_TEST = "is_casual_mask"
# Once such a plug-in is installed, the library calls that vendor's flash kernel, and builds its masks for it.
_VENDORS_WITH_FLASH = sorted({"gcu", "intel_hpu", "mlu", "npu"} & set(paddle.device.get_all_custom_device_type() or ()))


class _Adapter(AttentionAdapter):
    def reason_for_stock(self, layer: paddle.nn.Layer, base: LayerClass) -> str | None:
        if _VENDORS_WITH_FLASH and layer.config.use_flash_attention:
            return f"use_flash_attention selects the kernel of {_VENDORS_WITH_FLASH[0]}"
        return "context parallel is on" if vars(layer.config).get("context_parallel_degree", 1) > 1 else None

    def fits(self, layer: paddle.nn.Layer, base: LayerClass) -> bool:
        """Return whether this release of the class is one that the adapter understands."""
        return hasattr(getattr(layer, "config", None), "use_flash_attention")


def _not_repeated(states: Tensor, repeats: int) -> Tensor:
    """This replaces `repeat_kv`, because `attention` takes grouped heads as they are."""
    return states


def _without_flash(config: Any) -> Proxy:
    return Proxy(config, use_flash_attention=False, context_parallel_degree=1)


_verdicts: dict[object, bool] = {}


def _agree_once(function: Forward, config: Any, results: Callable[[], Iterator[tuple[Tensor, Tensor]]]) -> bool:
    """The library's code may read any setting, so each configuration has a trial of its own."""
    key = function, *(item for item in vars(config).items() if isinstance(item[1], (int, float, str)))
    if key not in _verdicts:
        _verdicts[key] = trial.agree(results)
    return _verdicts[key]


@dataclass(frozen=True)
class FunctionAdapter(_Adapter):
    """The class calls a function of its module: by name, or as the `attn_func` that it bound when it was built."""

    description = "nd.attention, except for context parallel and reshard"

    def reason_for_stock(self, layer: paddle.nn.Layer, base: LayerClass) -> str | None:
        if vars(layer).get("reshard_layer") is not None or "reshard_layer" in layer._sub_layers:
            return "it reshards"
        if not is_defined_in(_function_of(layer, base.forward), base.__module__):
            return "other code has replaced its attention function"
        return super().reason_for_stock(layer, base)

    def fits(self, layer: paddle.nn.Layer, base: LayerClass) -> bool:
        function = _function_of(layer, base.forward)
        if function is None or not super().fits(layer, base):
            return False
        if not is_defined_in(function, base.__module__):
            return True  # Each call leaves it to run, and the summary says so.
        return _agree_once(function, layer.config, lambda: _try_function(function, _without_flash(layer.config)))

    def adapt(self, stock: Forward) -> Forward:
        @functools.cache
        def rebound(function: Forward) -> tuple[Forward, Forward]:
            ours = called_like(function, attend)
            return with_globals(stock, repeat_kv=_not_repeated, **{_FUNCTION: ours}), ours

        is_bound = uses_name(stock, "attn_func")

        def forward(layer: paddle.nn.Layer, /, *arguments: Any, **keywords: Any) -> Any:
            run, ours = rebound(_function_of(layer, stock))
            return run(snapshot(layer, attn_func=ours) if is_bound else layer, *arguments, **keywords)

        return forward


def _function_of(layer: paddle.nn.Layer, forward: Forward) -> Any:
    if uses_name(forward, "attn_func"):
        function = getattr(layer, "attn_func", None)
        return function.func if type(function) is functools.partial else function
    return forward.__globals__.get(_FUNCTION) if uses_name(forward, _FUNCTION) else None


def attend(
    *,
    query_states: Tensor,
    config: Any,
    key_states: Tensor,
    value_states: Tensor,
    attention_mask: Tensor | None,
    output_attentions: bool,
    alibi: Tensor | None = None,
    attn_mask_startend_row_indices: Tensor | None = None,
    sequence_parallel: bool = False,
    training: bool = False,
    attn_dropout_prob: float = 0.0,
    trainer_mode: bool = False,
    reshard_layer: None = None,
    npu_is_casual: bool = False,
    skip_recompute: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """This replaces a family's `scaled_dot_product_attention`. Each family has some of these parameters."""
    batch, queries, heads, dim = query_states.shape
    keys, mask, indices, is_flash = key_states.shape[1], attention_mask, None, config.use_flash_attention
    if is_flash and attn_mask_startend_row_indices is not None:
        mask, indices = None, attn_mask_startend_row_indices
        if indices.ndim < 4:
            indices = indices.reshape([batch, -1, indices.shape[-1], 1])
    causal = mask is None and (queries == keys or bool(is_flash))
    if mask is None and not causal:
        # The stock triangle starts at the first key, where `causal` and flash attention end at the last.
        mask = paddle.full([1, 1, queries, keys], -math.inf, "float32").triu(1)
    elif mask is not None and not is_flash and mask.shape != [batch, 1, queries, keys]:
        mask = mask.reshape([batch, 1, queries, keys])
    if alibi is not None:
        alibi = alibi.reshape([batch, heads, 1, -1])
        wide = compute_dtype(*dtypes_of(alibi, mask))
        mask = alibi if mask is None else cast(alibi, wide) + cast(mask, wide)

    result = attention(
        query_states,
        key_states,
        value_states,
        mask,
        causal=causal,
        dropout=config.attention_dropout if training else attn_dropout_prob if trainer_mode else 0.0,
        return_weights=bool(output_attentions),
        startend_row_indices=indices,
    )
    shape = [batch * queries, heads * dim] if sequence_parallel else [batch, queries, heads * dim]
    return (result[0].reshape(shape), result[1]) if isinstance(result, tuple) else result.reshape(shape)


def _try_function(stock: Forward, config: Proxy) -> Iterator[tuple[Tensor, Tensor]]:
    if not takes_arguments_of(attend, stock):
        raise TypeError("the function has a parameter that we do not know")
    parameters = inspect.signature(stock).parameters
    ours = called_like(stock, with_globals(attend, attention=trial.formula))
    query, key, value = trial.operands()
    repeated = [stock.__globals__["repeat_kv"](it, trial.GROUPS) for it in (key, value)]
    options = {"training": False, "alibi": trial.sample(trial.BATCH * trial.HEADS, 1, trial.LENGTH)}
    options = {name: it for name, it in options.items() if name in parameters}
    for mask in None, trial.sample(trial.BATCH, 1, trial.LENGTH, trial.LENGTH):
        yield (
            stock(query, config, *repeated, mask, False, **options),
            ours(query, config, key, value, mask, False, **options),
        )


@dataclass(frozen=True)
class MistralAdapter(_Adapter):
    """Mistral's arithmetic is inline, but its flash branch is one call. So we take that branch and replace the call."""

    description = "nd.attention"

    def fits(self, layer: paddle.nn.Layer, base: LayerClass) -> bool:
        return super().fits(layer, base) and _agree_once(base.forward, layer.config, lambda: _try_mistral(layer, base))

    def adapt(self, stock: Forward) -> Forward:
        return _through_flash_branch(stock, _mistral)


def _through_flash_branch(stock: Forward, function: Forward, **overrides: object) -> Forward:
    rebound = with_globals(stock, repeat_kv=_not_repeated, F=SimpleNamespace(**{_FUNCTION: function}), **overrides)
    signature = inspect.signature(stock)

    def forward(layer: paddle.nn.Layer, /, *arguments: Any, **keywords: Any) -> Any:
        as_if_flash = snapshot(layer, config=Proxy(layer.config, use_flash_attention=True))
        given = signature.bind(as_if_flash, *arguments, **keywords).arguments
        mask, wants_weights = given.pop("attention_mask", None), bool(given.pop("output_attentions", False))
        # Unlike flash attention, the inline arithmetic is not causal without a mask.
        carried = _MaskAndWeights(mask, mask is None and bool(layer.config.use_flash_attention), wants_weights)
        output, _, cache = rebound(**given, attention_mask=carried)
        return output, carried.weights, cache

    return forward


@dataclass
class _MaskAndWeights:
    """This is passed in place of the mask, to bring back the weights that the flash branch cannot return."""

    mask: Tensor | None
    causal: bool
    wants_weights: bool
    weights: Tensor | None = None


def _mistral(query: Tensor, key: Tensor, value: Tensor, attn_mask: _MaskAndWeights, is_causal: bool) -> Tensor:
    carried = attn_mask
    result = attention(query, key, value, carried.mask, causal=carried.causal, return_weights=carried.wants_weights)
    if isinstance(result, tuple):
        result, carried.weights = result
    return result


def _try_mistral(layer: paddle.nn.Layer, base: LayerClass) -> Iterator[tuple[Tensor, Tensor]]:
    """The layer's own projections may be huge, or on a device, so the trial has small ones."""
    query, key, value = (it.flatten(2) for it in trial.operands())
    small = snapshot(
        layer,
        _sub_layers={},
        config=_without_flash(layer.config),
        training=False,
        num_heads=trial.HEADS,
        num_key_value_heads=trial.KEY_HEADS,
        num_key_value_groups=trial.GROUPS,
        head_dim=trial.DIM,
        hidden_size=trial.HEADS * trial.DIM,
        q_proj=lambda x: query,
        k_proj=lambda x: key,
        v_proj=lambda x: value,
        o_proj=lambda x: x,
        rotary_emb=lambda *arguments, **keywords: (None, None),
    )
    unrotated = {"apply_rotary_pos_emb": lambda query, key, *others: (query, key)}
    stock = with_globals(base.forward, **unrotated)
    ours = _through_flash_branch(base.forward, with_globals(_mistral, attention=trial.formula), **unrotated)
    for mask in None, trial.sample(trial.BATCH, 1, trial.LENGTH, trial.LENGTH):
        yield stock(small, query, attention_mask=mask)[0], ours(small, query, attention_mask=mask)[0]


@dataclass(frozen=True)
class PaddingAdapter(_Adapter):
    """Under flash attention a model drops a mask that it takes for causal. With a cache, that loses the padding."""

    description = "its stock code, which now keeps the padding mask when it decodes with flash attention"

    def fits(self, layer: paddle.nn.Layer, base: LayerClass) -> bool:
        return super().fits(layer, base) and layer.config.use_flash_attention and uses_name(base.forward, _CAUSAL_TEST)

    def adapt(self, stock: Forward) -> Forward:
        return with_globals(stock, **{_CAUSAL_TEST: _is_causal})


def _is_causal(mask: Tensor) -> bool:
    """The stock test also passes a mask that shows later keys, such as that of a prefix language model."""
    queries, keys = mask.shape[-2:]
    later = paddle.triu(paddle.ones_like(mask), keys - queries + 1)
    return bool(((mask == 0) == (later == 0)).all())


_FAMILIES = {
    "gemma.modeling.Gemma": FunctionAdapter(),
    "llama.modeling.Llama": FunctionAdapter(),
    "mistral.modeling.Mistral": MistralAdapter(),
    "mixtral.modeling.Mixtral": FunctionAdapter(),
    "qwen2.modeling.Qwen2": FunctionAdapter(),
    "qwen2_moe.modeling.Qwen2Moe": FunctionAdapter(),
}
ATTENTION: dict[str, _Adapter] = {
    f"paddlenlp.transformers.{family}{suffix}": adapter
    for family, of_attention in _FAMILIES.items()
    for suffix, adapter in (("Attention", of_attention), ("Model", PaddingAdapter()))
}


def find_adapter(layer: paddle.nn.Layer, cls: LayerClass) -> AttentionAdapter | None:
    """Return the adapter of a class in the table, unless this release of it computes something else."""
    adapter = ATTENTION.get(full_name(cls))
    return adapter if adapter and adapter.fits(layer, cls) else None
