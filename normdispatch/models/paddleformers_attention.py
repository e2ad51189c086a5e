"""The adapter for the attention classes of PaddleFormers."""

import functools
import inspect
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import FrameType, SimpleNamespace
from typing import Any

import paddle
from paddle import Tensor

from normdispatch.models import attention_trial as trial
from normdispatch.models.attention import AttentionAdapter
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

_REGISTRY = "ALL_ATTENTION_FUNCTIONS"
_IMPLEMENTATIONS = "eager", "sdpa", "flashmask"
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

    description = "nd.attention"

    def reason_for_stock(self, layer: paddle.nn.Layer, base: LayerClass) -> str | None:
        if self.is_bound and not uses_name(layer.attn_func, _REGISTRY):
            return "other code has replaced its attention function"
        name = _implementation(layer)
        return None if name in _IMPLEMENTATIONS else f"its attention implementation is {name!r}"

    def adapt(self, stock: Forward) -> Forward:
        names = list(inspect.signature(stock).parameters)[1:]

        def forward(layer: paddle.nn.Layer, /, *arguments: Any, **keywords: Any) -> Any:
            wants_weights = _wants_weights(layer, dict(zip(names, arguments, strict=False), **keywords))
            if not self.is_bound:
                return _with_our_registry(stock, wants_weights)(layer, *arguments, **keywords)
            attend = _with_our_registry(layer.attn_func, wants_weights)
            return stock(snapshot(layer, attn_func=attend), *arguments, **keywords)

        return forward


def _implementation(layer: paddle.nn.Layer) -> str | None:
    return vars(layer).get("attn_implementation") or getattr(layer.config, "_attn_implementation", None)


def _wants_weights(layer: paddle.nn.Layer, arguments: Mapping[str, Any]) -> bool:
    """Many layers always return their weights, which rules the fused kernel out, and PaddleFormers then drops them."""
    if arguments.get("output_attentions") or vars(layer.config).get("output_attentions") or layer._forward_post_hooks:
        return True
    frame: FrameType | None = sys._getframe()
    while frame and (module := frame.f_globals.get("__name__", "")).startswith(_BETWEEN_LAYER_AND_CALLER):
        frame = frame.f_back
    return not module.startswith(_CALLERS_THAT_DROP_WEIGHTS)


def find_adapter(layer: paddle.nn.Layer, cls: LayerClass) -> AttentionAdapter | None:
    """Return the adapter for the `forward` that `cls` itself defines, if it is PaddleFormers' and uses the registry.

    There is none if this release's attention function computes something else.
    """
    if not cls.__module__.startswith("paddleformers.") or not hasattr(layer, "config"):
        return None
    forward = vars(cls).get("forward")
    is_bound = not uses_name(forward, _REGISTRY) and uses_name(forward, "attn_func")
    caller: Any = vars(layer).get("attn_func") if is_bound else forward
    if not uses_name(caller, _REGISTRY) or _REGISTRY not in caller.__globals__:
        return None
    if (name := _implementation(layer)) in _IMPLEMENTATIONS and name in caller.__globals__[_REGISTRY]:
        function = caller.__globals__[_REGISTRY][name]
        if _is_the_librarys(function, name) and not _passes_trial(function, name):
            return None
    return RegistryAdapter(is_bound)


@functools.cache
def _with_our_registry(function: Forward, wants_weights: bool) -> Forward:
    return with_globals(function, **{_REGISTRY: _Registry(function.__globals__, wants_weights)})


@dataclass(frozen=True)
class _Registry:
    """This reads the module's registry, but gives our function in place of each of the library's."""

    module: Mapping[str, Any]
    wants_weights: bool

    def __getitem__(self, name: str) -> Any:
        function = self.module[_REGISTRY][name]
        is_known = _is_the_librarys(function, name) and _passes_trial(function, name)
        return _in_place_of(function, name, self.wants_weights) if is_known else function


def _is_the_librarys(function: object, name: str) -> bool:
    return name in _IMPLEMENTATIONS and is_defined_in(function, f"paddleformers.nn.attention.{name}_attention")


@functools.cache
def _in_place_of(stock: Forward, name: str, wants_weights: bool) -> Forward:
    return called_like(stock, functools.partial(_attend, name, wants_weights and name == "eager"))


def _attend(
    name: str,
    wants_weights: bool,
    /,
    module: paddle.nn.Layer,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    attn_mask_startend_row_indices: Tensor | None = None,
    dropout: float = 0.0,
    sink: Tensor | None = None,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **unused: Any,
) -> tuple[Tensor, Tensor | None]:
    """The inputs are [batch, heads, sequence, dim]."""
    mask, indices, is_eager = attention_mask, attn_mask_startend_row_indices, name == "eager"
    if indices is not None and (mask is None or not is_eager):
        mask, indices = None, indices.unsqueeze(-1) if indices.ndim == 3 else indices
        causal = _is_sparse_mask_causal(name, indices.shape[-1], is_causal, sink is not None)
    elif is_eager:
        indices, causal = None, False
    else:
        causal = mask is None and getattr(module, "is_causal", True) if is_causal is None else is_causal
    if mask is not None and mask.shape[-1] > key.shape[2]:
        mask = mask[..., : key.shape[2]]
    query, key, value = (tensor.transpose(_SWAP_HEADS_AND_SEQUENCE) for tensor in (query, key, value))
    result = attention(
        query,
        key,
        value,
        mask,
        causal=bool(causal),
        # Without a sink the flash implementations ignore `scaling`, and DeepseekV3 relies on that.
        scale=scaling if is_eager or sink is not None else None,
        dropout=dropout,
        training=module.training,
        return_weights=wants_weights,
        sinks=sink,
        startend_row_indices=indices,
    )
    output, weights = result if isinstance(result, tuple) else (result, None)
    return output.flatten(2), weights


def _is_sparse_mask_causal(name: str, bounds: int, is_causal: bool | None, has_sink: bool) -> bool:
    """Two bounds for a key can mean either, and each implementation settles that in its own way."""
    if bounds != 2 or name == "sdpa":
        return bounds == 1
    if is_causal is None and name == "eager":
        raise ValueError("is_causal must be given with row indices that have two bounds for each key")
    return not has_sink if is_causal is None else is_causal


@functools.cache
def _passes_trial(stock: Forward, name: str) -> bool:
    return takes_arguments_of(_attend, stock) and trial.agree(lambda: _try(stock, name))


def _try(function: Forward, name: str) -> Iterator[tuple[Tensor, Tensor]]:
    """A CPU has no sound flash kernels, so for those the trial covers what the library does around them."""

    def with_sink(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sink: Tensor,
        attention_mask: Tensor | None = None,
        softmax_scale: float | None = None,
        **options: Any,
    ) -> Tensor:
        return trial.formula(query, key, value, attention_mask, scale=softmax_scale, sinks=sink, **options)

    def sdpa(query: Tensor, key: Tensor, value: Tensor, mask: Any, _: float, is_causal: bool, **options: Any) -> Tensor:
        return trial.formula(query, key, value, mask, causal=is_causal, **options)

    nn = Proxy(paddle.nn, functional=Proxy(paddle.nn.functional, scaled_dot_product_attention=sdpa))
    stock = with_globals(function, nn=nn, flashmask_attention=trial.formula, sink_attention_forward=with_sink)
    ours = functools.partial(with_globals(_attend, attention=trial.formula), name, False)
    module = SimpleNamespace(training=False, num_key_value_groups=trial.GROUPS)
    operands = [it.transpose(_SWAP_HEADS_AND_SEQUENCE) for it in trial.operands()]
    ends = paddle.to_tensor([[[2, 2] + [trial.LENGTH] * (trial.LENGTH - 2)]] * trial.BATCH, "int32")
    # The stock flashmask function ignores a dense mask, and so attends to padding. Ours does not.
    dense = None if name == "flashmask" else trial.sample(trial.BATCH, 1, trial.LENGTH, trial.LENGTH)
    for mask, indices in (None, None), (dense, None), (None, ends):
        for sink in None, trial.sample(trial.HEADS):
            options = {"attention_mask": mask, "attn_mask_startend_row_indices": indices, "sink": sink, "scaling": 0.25}
            yield stock(module, *operands, **options)[0], ours(module, *operands, **options)[0]
