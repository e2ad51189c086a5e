"""The way into PaddleFormers 1.2.0, whose layers look their attention function up by name in one registry."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import Tensor

from normdispatch.models.attention.seam import Seam
from normdispatch.models.rebinding import Forward, is_defined_in, snapshot, uses_names, with_globals
from normdispatch.nn.class_swap import LayerClass
from normdispatch.ops.attention import attention

_REGISTRY = "ALL_ATTENTION_FUNCTIONS"
_EAGER_MODULE = "paddleformers.nn.attention.eager_attention"
_SWAP_HEADS_AND_SEQUENCE = [0, 2, 1, 3]


@dataclass(frozen=True)
class RegistrySeam(Seam):
    """The look-up is in `forward`, or else in the `attn_func` that the layer bound when it was built."""

    is_bound: bool

    @property
    def description(self) -> str:
        return "nd.attention, except for attention sinks and implementations other than eager"

    def bypass(self, layer: paddle.nn.Layer, base: LayerClass) -> str | None:
        if self.is_bound and not _reads_registry(layer.attn_func):
            return "other code has replaced its attention function"
        name = vars(layer).get("attn_implementation") or layer.config._attn_implementation
        if name != "eager":
            return f"its attention implementation is {name!r}"
        return "it has attention sinks" if layer._parameters.get("sinks") is not None else None

    def route(self, stock: Forward) -> Forward:
        if not self.is_bound:
            return _with_our_registry(stock)

        def forward(layer: paddle.nn.Layer, *arguments: Any, **keywords: Any) -> Any:
            return stock(snapshot(layer, attn_func=_with_our_registry(layer.attn_func)), *arguments, **keywords)

        return forward


def find_seam(layer: paddle.nn.Layer, cls: LayerClass) -> Seam | None:
    """The seam in the `forward` that `cls` itself defines, if it is PaddleFormers' and has one."""
    if not cls.__module__.startswith("paddleformers."):
        return None
    forward = vars(cls).get("forward")
    if _reads_registry(forward):
        return RegistrySeam(is_bound=False)
    if uses_names(forward, "attn_func") and _reads_registry(vars(layer).get("attn_func")):
        return RegistrySeam(is_bound=True)
    return None


def _reads_registry(function: object) -> bool:
    return uses_names(function, _REGISTRY)


@functools.cache
def _with_our_registry(function: Forward) -> Forward:
    return with_globals(function, **{_REGISTRY: _Registry(function.__globals__)})


@dataclass(frozen=True)
class _Registry:
    """The module's registry, with our function wherever it has the stock eager one."""

    module: Mapping[str, Any]

    def __getitem__(self, name: str) -> Any:
        function = self.module[_REGISTRY][name]
        return functools.partial(_eager, function) if is_defined_in(function, _EAGER_MODULE) else function


def _eager(
    stock: Callable[..., tuple[Tensor, Tensor]],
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
) -> tuple[Tensor, Tensor]:
    """Takes [batch, heads, sequence, dim]. `is_causal` only says how to read a sparse mask."""
    if sink is not None:
        return stock(module, query, key, value, attention_mask, dropout, sink, scaling, is_causal, **options)
    mask, sparse_mask = attention_mask, options.get("attn_mask_startend_row_indices")
    if mask is None and sparse_mask is not None:
        mask = stock.__globals__["_gen_from_sparse_attn_mask_indices"](sparse_mask, query.dtype, is_causal)
    if mask is not None and mask.shape[-1] > key.shape[2]:
        mask = mask[..., : key.shape[2]]
    query, key, value = (tensor.transpose(_SWAP_HEADS_AND_SEQUENCE) for tensor in (query, key, value))
    output, weights = attention(
        query, key, value, mask, scale=scaling, dropout=dropout, training=module.training, return_weights=True
    )
    return output.flatten(2), weights
