"""Paddle's attention functions, on `nd.attention`.

Their meaning depends on the kernel that Paddle picks. Its composed code aligns `causal` to the first key and then
ignores the mask, while a flash kernel, which only accelerators have and only for half types, aligns it to the last.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import paddle
from paddle import Tensor

from normdispatch._paddle.devices import is_on_host
from normdispatch.models.attention.fused import Output, attend
from normdispatch.models.attention.products import as_auto_cast_would, is_plain
from normdispatch.models.deferred import Step, current, evaluate
from normdispatch.models.substitution import Sample, Substitution, made_up

BATCH, LENGTH, HEADS, KEY_HEADS, DIM = 2, 5, 4, 2, 8  # A trial has these sizes.


def _attend(
    query: Any, key: Any, value: Any, mask: Any, causal: Any, training: Any, is_flash: bool, **options: Any
) -> Any:
    query, key, value, mask = map(evaluate, (query, key, value, mask))
    if not all(map(is_plain, (query, key, value))) or query.ndim != 4:
        return NotImplemented
    query, key, value = map(as_auto_cast_would, (query, key, value))
    queries, keys = query.shape[1], key.shape[1]
    is_ambiguous = (causal and (queries != keys or mask is not None)) or getattr(mask, "ndim", 0) == 3
    if is_ambiguous and not is_flash:
        if query.element_size() == 2 and not is_on_host(query):
            return NotImplemented
        if causal and queries > keys:
            mask, causal = paddle.full([queries, keys], -math.inf, "float32").triu(1), False
        elif causal:
            key, value, mask = key[:, :queries], value[:, :queries], None
    if mask is not None and mask.ndim < 4:
        mask = mask.unsqueeze(1) if is_flash and mask.ndim == 3 else mask.reshape([*[1] * (4 - mask.ndim), *mask.shape])
    current.most_rows = math.inf
    return attend(query, key, value, mask, causal=bool(causal), training=bool(training), **options)


def _scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    training: bool = True,
    backend: str | None = None,
    scale: float | None = None,
    enable_gqa: bool = True,
    name: str | None = None,
    *,
    is_flash: bool = False,
) -> Any:
    if backend is not None or not (enable_gqa or query.shape[2:3] == key.shape[2:3]):
        return NotImplemented
    output = _attend(
        query, key, value, attn_mask, is_causal, training, is_flash, scale=scale or None, dropout=dropout_p
    )
    return output if output is NotImplemented else Output(output, has_heads_first=False).step()


def _flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float = 0.0,
    causal: bool = False,
    return_softmax: bool = False,
    *,
    training: bool = True,
    is_flash: bool = False,
    **others: Any,
) -> Any:
    """The kernels differ in what they make of the other arguments."""
    if any(others.values()) or (return_softmax and not is_flash):
        return NotImplemented
    result = _attend(
        query, key, value, None, causal, training, is_flash, dropout=dropout, return_weights=bool(return_softmax)
    )
    return result if return_softmax or result is NotImplemented else (result, None)


def _flashmask_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    startend_row_indices: Tensor | None = None,
    *,
    dropout: float = 0.0,
    causal: bool = False,
    training: bool = True,
    softmax_scale: float | None = None,
    **others: Any,
) -> Any:
    """It has only a flash kernel."""
    if any(it is not None and it is not False and it != "" for it in others.values()):
        return NotImplemented
    options = {"scale": softmax_scale, "dropout": dropout, "startend_row_indices": startend_row_indices}
    return _attend(query, key, value, None, causal, training, True, **options)


def _lengths(query: Any, key: Any, **others: Any) -> int:
    """Return whether there are fewer keys than queries, as many, or more."""
    queries, keys = (getattr(it, "shape", [0, 0])[1:2] for it in (query, key))
    return int(keys > queries) - int(keys < queries)


def _samples(stock: object, /, query: Any, key: Any, value: Any, **others: Any) -> Iterator[Sample]:
    keys = LENGTH + 2 * _lengths(query, key)
    small = {"query": made_up(BATCH, LENGTH, HEADS, DIM)}
    small |= {name: made_up(BATCH, keys, HEADS, DIM, seed=seed) for seed, name in enumerate(["key", "value"], 1)}
    if (mask := others.get("attn_mask")) is not None:
        small["attn_mask"] = made_up(*[BATCH, HEADS, LENGTH, keys][-mask.ndim :]).detach()
    without_draws = {name: 0.0 for name in others if name.startswith("dropout")}
    yield Sample(
        (), {name: None if isinstance(it, Tensor) else it for name, it in others.items()} | small | without_draws
    )


def _with_sequence_first(stock: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    is_ours = is_on_host(query := evaluate(arguments[0])) or query.element_size() > 2
    step = _scaled_dot_product_attention(*arguments, **keywords, is_flash=True) if is_ours else NotImplemented
    return (step.state.tensor if type(step) is Step else stock(*arguments, **keywords)).transpose([1, 0, 2, 3])


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "scaled_dot_product_attention": _scaled_dot_product_attention,
    "flash_attention": _flash_attention,
}

FUNCTIONS = tuple(
    Substitution(f"paddle.{name}", function, _samples, by_name=True, variant=_lengths)
    for name, function in {**_FUNCTIONS, "flashmask_attention": _flashmask_attention}.items()
)
AS_FLASH_KERNELS = tuple(
    Substitution(
        f"paddle.{name}",
        functools.partial(function, is_flash=True),
        corrects="the model is written for a flash kernel, and is wrong with a cache on Paddle's composed code",
    )
    for name, function in _FUNCTIONS.items()
)
WITH_SEQUENCE_FIRST = Substitution(
    "paddle.scaled_dot_product_attention",
    _with_sequence_first,
    corrects="the model reshapes the result, where it should move the batch behind the sequence",
    takes_stock=True,
)
