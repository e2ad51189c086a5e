"""The substitutions for the attention functions in PaddleFormers' registry."""

import functools
import math
from collections.abc import Callable, Iterator
from types import FunctionType, SimpleNamespace
from typing import Any

import paddle
from paddle import Tensor

from normdispatch.models.attention.fused import SWAP_HEADS_AND_SEQUENCE, attend
from normdispatch.models.attention.paddle_functions import BATCH, DIM, HEADS, KEY_HEADS, LENGTH
from normdispatch.models.attention.products import as_auto_cast_would
from normdispatch.models.deferred import current, evaluate
from normdispatch.models.substitution import Sample, Substitution, made_up
from normdispatch.ops.attention.op import attention


def attention_function(callee: str, name: str) -> Substitution:
    """`name` is the function's in the registry."""
    function, samples = functools.partial(_attend, name), functools.partial(_samples, name)
    return Substitution(callee, function, samples, by_name=True, reference=_without_flash_kernels)


def _attend(
    name: str,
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
) -> Any:
    """The inputs are [batch, heads, sequence, dim]."""
    mask, indices, is_eager, wanted = (
        evaluate(attention_mask),
        attn_mask_startend_row_indices,
        name == "eager",
        current.wanted[1],
    )
    wants_weights = is_eager and (wanted is None or wanted(1))
    query, key, value = (
        as_auto_cast_would(evaluate(it)).transpose(SWAP_HEADS_AND_SEQUENCE) for it in (query, key, value)
    )
    if wants_weights and query.element_size() == 2:  # Ours would be a rounded copy of those in the output's graph.
        return NotImplemented
    if indices is not None and (mask is None or not is_eager):
        mask, indices = None, indices.unsqueeze(-1) if indices.ndim == 3 else indices
        causal = _is_sparse_mask_causal(name, indices.shape[-1], is_causal, sink is not None)
    elif is_eager:
        indices, causal = None, False
    else:
        causal = mask is None and getattr(module, "is_causal", True) if is_causal is None else is_causal
    if mask is not None and mask.shape[-1] > key.shape[1]:
        mask = mask[..., : key.shape[1]]
    current.most_rows = math.inf
    result = attend(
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


def _samples(name: str, stock: object, /, module: paddle.nn.Layer, **given: Any) -> Iterator[Sample]:
    heads = KEY_HEADS if hasattr(module, "num_key_value_groups") else HEADS
    stand_in = SimpleNamespace(
        training=False, num_key_value_groups=HEADS // heads, is_causal=getattr(module, "is_causal", True)
    )
    shapes: dict[str, Any] = {
        "query": (BATCH, HEADS, LENGTH, DIM),
        **dict.fromkeys(["key", "value"], (BATCH, heads, LENGTH, DIM)),
    }
    # The stock flashmask function ignores a dense mask, and so attends to padding. Ours does not.
    shapes |= {"sink": (HEADS,)} | ({} if name == "flashmask" else {"attention_mask": (BATCH, 1, LENGTH, LENGTH)})
    small = {it: made_up(*shape, seed=i) for i, (it, shape) in enumerate(shapes.items()) if given.get(it) is not None}
    if given.get(sparse := "attn_mask_startend_row_indices") is not None:
        small[sparse] = paddle.to_tensor([[[2, 2] + [LENGTH] * (LENGTH - 2)]] * BATCH, "int32")
    plain = {it: None if isinstance(value, Tensor) else value for it, value in given.items()}
    yield Sample((), plain | small | {"module": stand_in, "dropout": 0.0})


def _without_flash_kernels(stock: Any) -> Callable[..., Any]:
    """A CPU has none, so for those functions the trial covers what the library does around them."""

    def with_sink(
        *tensors: Tensor, attention_mask: Any = None, softmax_scale: Any = None, dropout_p: float, **options: Any
    ) -> Any:
        query, key, value, sinks = tensors
        return attention(query, key, value, attention_mask, sinks=sinks, scale=softmax_scale, **options)

    def sdpa(query: Tensor, key: Tensor, value: Tensor, mask: Any, _: float, is_causal: bool, **unused: Any) -> Any:
        return attention(query, key, value, mask, causal=bool(is_causal))

    lent: dict[str, Any] = {"flashmask_attention": attention, "sink_attention_forward": with_sink}
    if "scaled_dot_product_attention" in stock.__code__.co_names:
        lent["nn"] = SimpleNamespace(functional=SimpleNamespace(scaled_dot_product_attention=sdpa))
    return FunctionType(stock.__code__, stock.__globals__ | lent, None, stock.__defaults__, stock.__closure__)
