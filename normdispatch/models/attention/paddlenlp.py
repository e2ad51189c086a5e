"""The substitutions for the attention functions of PaddleNLP's Llama-like families."""

import copy
import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import paddle
from paddle import Tensor

from normdispatch.dtypes import compute_dtype
from normdispatch.models.attention.fused import Repeated, attend, grouped
from normdispatch.models.attention.paddle_functions import BATCH, DIM, HEADS, LENGTH
from normdispatch.models.attention.products import as_auto_cast_would, is_plain
from normdispatch.models.deferred import current, evaluate
from normdispatch.models.substitution import Sample, Substitution, made_up
from normdispatch.ops.primitives import cast, dtypes_of

# Once such a plug-in is installed, the library calls that vendor's flash kernel, and builds its masks for it.
_VENDORS_WITH_FLASH = {"gcu", "intel_hpu", "mlu", "npu"} & set(paddle.device.get_all_custom_device_type() or ())


def attention_function(callee: str) -> tuple[Substitution, Substitution]:
    """The second takes the place of the first, where corrections apply."""
    corrects = "flash attention gives what the config without it gives, with no flash kernel"
    plain = Substitution(callee, functools.partial(_attend, False), _samples, by_name=True)
    return plain, replace(plain, function=functools.partial(_attend, True), corrects=corrects)


def repeat_kv(callee: str, axis: int) -> Substitution:
    def repeat(hidden_states: Any, n_rep: int) -> Any:
        if n_rep == 1 or not is_plain(states := evaluate(hidden_states)) or states.ndim != 4:
            return NotImplemented
        repeated = Repeated(states, axis, n_rep)
        return repeated.step()._replace(compute=repeated.as_in_stock)

    return Substitution(callee, repeat, lambda stock, _, n_rep: [Sample((made_up(2, 3, 4, 5), n_rep), {})])


def causal_test(callee: str) -> Substitution:
    return Substitution(
        callee, _is_causal, corrects="it passes a mask of padding or of a prefix, which is then dropped"
    )


def _attend(
    takes_flash: bool,
    /,
    query_states: Tensor,
    config: Any,
    key_states: Any,
    value_states: Any,
    attention_mask: Tensor | None,
    output_attentions: bool,
    alibi: Tensor | None = None,
    attn_mask_startend_row_indices: Tensor | None = None,
    sequence_parallel: bool = False,
    training: bool = False,
    attn_dropout_prob: float = 0.0,
    trainer_mode: bool = False,
    reshard_layer: object = None,
    npu_is_casual: bool = False,
    skip_recompute: bool = False,
) -> Any:
    """This is a family's `scaled_dot_product_attention`. Each family has some of these parameters."""
    query, is_flash = as_auto_cast_would(evaluate(query_states)), config.use_flash_attention
    is_parallel = reshard_layer is not None or vars(config).get("context_parallel_degree", 1) > 1
    # In a half type, our weights are a rounded copy of those in the output's graph.
    is_left = (not takes_flash or _VENDORS_WITH_FLASH) if is_flash else output_attentions and query.element_size() == 2
    if is_parallel or is_left:
        return NotImplemented
    batch, queries, heads, dim = query.shape
    keys, mask, indices = key_states.shape[1], evaluate(attention_mask), None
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

    current.most_rows = math.inf
    key, value = map(as_auto_cast_would, grouped(key_states, value_states, axis=2))
    result = attend(
        query,
        key,
        value,
        mask,
        causal=causal,
        dropout=config.attention_dropout if training else attn_dropout_prob if trainer_mode else 0.0,
        return_weights=bool(output_attentions),
        startend_row_indices=indices,
    )
    shape = [batch * queries, heads * dim] if sequence_parallel else [batch, queries, heads * dim]
    return (result[0].reshape(shape), result[1]) if isinstance(result, tuple) else result.reshape(shape)


def _samples(stock: object, /, config: Any, **given: Any) -> Iterator[Sample]:
    """A CPU has no flash kernel, so the trial covers the plain code."""
    config = copy.copy(config)
    vars(config).update(use_flash_attention=False, context_parallel_degree=1, attention_dropout=0.0)
    small = {
        f"{it}_states": made_up(BATCH, LENGTH, HEADS, DIM, seed=i) for i, it in enumerate(["query", "key", "value"])
    }
    shapes = {"attention_mask": (BATCH, 1, LENGTH, LENGTH), "alibi": (BATCH * HEADS, 1, LENGTH)}
    small |= {name: made_up(*shape).detach() for name, shape in shapes.items() if given.get(name) is not None}
    cleared = {"attn_mask_startend_row_indices": None, "reshard_layer": None, "attn_dropout_prob": 0.0}
    yield Sample((), given | {name: it for name, it in cleared.items() if name in given} | small | {"config": config})


def _is_causal(attention_mask: Tensor) -> bool:
    queries, keys = attention_mask.shape[-2:]
    later = paddle.triu(paddle.ones_like(attention_mask), keys - queries + 1)
    return bool(((attention_mask == 0) == (later == 0)).all())
