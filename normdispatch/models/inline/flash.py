"""Paddle's attention functions, on `nd.attention`. As in `steps`, None lets Paddle's own function run.

`causal` is aligned to the last key, as in the flash kernels that models are written for.
"""

from collections.abc import Callable
from typing import Any

from paddle import Tensor

from normdispatch.models.inline.products import as_auto_cast_would, is_plain, on_one_device
from normdispatch.ops.attention.op import attention


def _attend(query: Any, key: Any, value: Any, mask: Any = None, **options: Any) -> Any:
    if not all(map(is_plain, (query, key, value))) or query.ndim != 4:
        return None
    if mask is not None and mask.ndim < 4:
        # Paddle's CPU code takes the first of three axes for the heads, and its flash kernel for the batch.
        is_per_sample = mask.ndim == 3 and mask.shape[0] != query.shape[2]
        mask = mask.unsqueeze(1) if is_per_sample else mask.reshape([*[1] * (4 - mask.ndim), *mask.shape])
    options |= {name: bool(options[name]) for name in ("causal", "training")}
    query, key, value, mask = on_one_device(*map(as_auto_cast_would, (query, key, value)), mask)
    return attention(query, key, value, mask, **options)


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
) -> Any:
    if backend is not None:
        return None
    return _attend(query, key, value, attn_mask, causal=is_causal, scale=scale, dropout=dropout_p, training=training)


def _flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float = 0.0,
    causal: bool = False,
    return_softmax: bool = False,
    *,
    training: bool = True,
    softmax_scale: float | None = None,
) -> Any:
    options = {"causal": causal, "scale": softmax_scale, "dropout": dropout, "training": training}
    result = _attend(query, key, value, return_weights=bool(return_softmax), **options)
    return result if return_softmax or result is None else (result, None)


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
) -> Any:
    options = {"causal": causal, "scale": softmax_scale, "dropout": dropout, "training": training}
    return _attend(query, key, value, startend_row_indices=startend_row_indices, **options)


FLASH: dict[str, Callable[..., Any]] = {
    "scaled_dot_product_attention": _scaled_dot_product_attention,
    "flash_attention": _flash_attention,
    "flashmask_attention": _flashmask_attention,
}
