"""Attention: its public function, its checks, and the signatures of its kernels."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from paddle import Tensor

from normdispatch._paddle.devices import call_isolated, draw_seed, is_grad_enabled
from normdispatch._paddle.tensors import Tensors, tensor_dtype
from normdispatch._paddle.tracing import hidden_from_tracers, not_rewritten
from normdispatch.autograd.copies import off_pinned_memory
from normdispatch.dispatch.arguments import check_tensor, describe_call, is_symbolic
from normdispatch.dispatch.contract import STRIDED, Call, TensorSpec
from normdispatch.dispatch.explain import made_of_steps
from normdispatch.dispatch.op import Backward, Description, Function, size_bucket
from normdispatch.dispatch.plan import dispatch
from normdispatch.dtypes import FLOATS, compute_dtype
from normdispatch.ops.attention import blocks, reference, steps
from normdispatch.ops.checks import check_floats, finite_number, flag, integer, same_shape
from normdispatch.ops.define import define
from normdispatch.ops.masks.op import check_masks, matrix_at_rank

_OPERANDS = "query", "key", "value"


@made_of_steps(3)
@not_rewritten
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    padding_mask: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    dropout: float = 0.0,
    training: bool = True,
    return_weights: bool = False,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    startend_row_indices: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """softmax(query @ key.T * scale + mask) @ value, in float32 or wider. A query that sees no key gives zeros.

    Args:
        query: [batch, queries, heads, dim].
        key, value: [batch, keys, key_heads, dim], where key_heads divides heads. The value may have a dim of its own.
        mask, padding_mask, causal: As in `mask_add`, for scores of shape [batch, heads, queries, keys].
        scale: By default 1 / sqrt(dim).
        dropout: The share of the weights to drop while `training`.
        return_weights: Return (output, weights), with the weights as applied: [batch, heads, queries, keys].
        window: A query sees the keys fewer than this many positions from its own, aligned as `causal` is.
        softcap: The scaled scores become softcap * tanh(scores / softcap), before the masks.
        sinks: [heads]. Each row's softmax gets its head's sink as one more logit, which has no value.
        startend_row_indices: For each key, ranges of queries that may not see it, as in Paddle's flashmask_attention.
    """
    tensors = query, key, value, mask, padding_mask, sinks, startend_row_indices, None
    # The window's type is part of the plan's key, so that 2.0 and True are refused even after 2 and 1 have been seen.
    options = scale, causal, window, softcap, type(window), 0.0
    is_usual = type(dropout) is float and not dropout and type(training) is bool and return_weights is False
    if is_usual and getattr(mask, "ndim", 0) != 2 and startend_row_indices is None:
        return dispatch(ATTENTION, tensors, options)
    return _with_preparation(tensors, options[:-1], dropout, training, return_weights)


@hidden_from_tracers
def _with_preparation(
    tensors: tuple[Any, ...], options: tuple[Any, ...], dropout: Any, training: Any, return_weights: Any
) -> Any:
    query, key, value, mask, padding_mask, sinks, indices, seed = off_pinned_memory(tensors)
    if not 0 <= (rate := finite_number(dropout, "dropout")) <= 1:
        raise ValueError(f"dropout must be from 0 to 1, not {dropout}")
    options = *options, rate * flag(training, "training")
    for name, tensor in zip(ATTENTION.signature.inputs, tensors, strict=True):
        if tensor is not None or name in _OPERANDS:
            check_tensor(name, tensor)
    if mask is not None and query.ndim == key.ndim == 4 and tensor_dtype(mask) in FLOATS:
        mask = matrix_at_rank(mask, (query.shape[0], query.shape[2], query.shape[1], key.shape[1]))
    if indices is not None and tensor_dtype(indices) == "int64":
        indices = indices.clip(-1, 2**30).astype("int32")
    if options[-1] and seed is None and not is_symbolic(query):
        seed = draw_seed(query.place)
    tensors = query, key, value, mask, padding_mask, sinks, indices, seed
    if not flag(return_weights, "return_weights"):
        return dispatch(ATTENTION, tensors, options)
    call, device = describe_call(ATTENTION, tensors, options)
    return call_isolated(
        device, is_grad_enabled(), steps.with_weights, ATTENTION.named(tensors), _options(**call.options)
    )


def seeded_attention(query: Tensor, key: Tensor, value: Tensor, *, filled: int | None = None, **others: Any) -> Any:
    """This is `attention` for callers that have drawn dropout's seed, or use only the `filled` part of a cache."""
    if filled is not None:
        key, value = key[:, :filled], value[:, :filled]
    if "seed" not in others:
        return attention(query, key, value, **others)
    tensors = query, key, value, *map(others.get, ATTENTION.signature.inputs[3:])
    window = others.get("window")
    options = others.get("scale"), others.get("causal", False), window, others.get("softcap"), type(window)
    return _with_preparation(tensors, options, others["dropout"], True, others.get("return_weights", False))


def _describe(
    inputs: Mapping[str, TensorSpec], scale: Any, causal: Any, window: Any, softcap: Any, _: Any, dropout: float
) -> Description:
    check_floats({name: inputs[name] for name in (*_OPERANDS, "sinks") if name in inputs})
    _check_shapes(inputs)
    query, key, value, mask = (*(inputs[name] for name in _OPERANDS), inputs.get("mask"))
    (batch, queries, heads, dim), (_, keys, key_heads, value_dim) = query.shape, value.shape
    check_masks(inputs, (batch, heads, queries, keys))
    wide = compute_dtype(query.dtype, key.dtype, value.dtype, mask and mask.dtype)
    options = {
        "scale": 1 / math.sqrt(dim) if scale is None else finite_number(scale, "scale", dtype=wide),
        "causal": flag(causal, "causal"),
        "window": None if window is None else _checked_window(window),
        "softcap": None if softcap is None else _checked_softcap(softcap, wide),
        "dropout": dropout,
        "mask_grad": mask is not None and mask.needs_grad,
    }
    if indices := inputs.get("startend_row_indices"):
        _check_row_indices(indices, key.shape, heads, bool(causal))
    floats = {spec.dtype for name, spec in inputs.items() if spec.dtype in FLOATS and name != "padding_mask"}
    features = {
        "select_mask": mask is not None and mask.dtype not in FLOATS,
        "mixed_dtypes": len(floats) > 1,
        "grouped_heads": key_heads != heads,
        "unequal_lengths": queries != keys,
        "value_dim": value_dim != dim,
    }
    return Description({"y": TensorSpec((batch, queries, heads, value_dim), query.dtype)}, options, features)


def _check_shapes(specs: Mapping[str, TensorSpec]) -> None:
    for name in _OPERANDS:
        if len(shape := specs[name].shape) != 4:
            raise ValueError(f"{name} must be [batch, sequence, heads, dim], but has shape {list(shape)}")
    query, key, value = (specs[name].shape for name in _OPERANDS)
    if not same_shape((query[0], query[3]), (key[0], key[3])):
        raise ValueError(f"key of shape {list(key)} must have the batch and dim of query, of shape {list(query)}")
    if not same_shape(key[:3], value[:3]):
        raise ValueError(f"value of shape {list(value)} must have the batch, keys and heads of key, {list(key)}")
    if -1 in (query[2], query[3], key[2]):
        raise ValueError("the heads and dim of query and key must be known when the graph is traced")
    if query[2] != key[2] and (key[2] == 0 or query[2] % key[2]):
        raise ValueError(f"the {key[2]} heads of key must divide the {query[2]} heads of query")
    if query[3] == 0:
        raise ValueError("query must have a dim of at least 1")
    if "sinks" in specs and not same_shape(specs["sinks"].shape, query[2:3]):
        given = list(specs["sinks"].shape)
        raise ValueError(f"sinks must have shape [{query[2]}], one for each head of query, not {given}")


def _checked_window(window: object) -> int:
    if (size := integer(window, "window")) < 1:
        raise ValueError(f"window must be at least 1, or None for no window, not {size}")
    return min(size, 2**62)  # Kernels add it to positions in 64 bits.


def _checked_softcap(softcap: object, dtype: str) -> float:
    if (cap := finite_number(softcap, "softcap", dtype=dtype)) < 1e-30:
        raise ValueError(f"softcap must be positive, or None for no cap, not {cap}")
    return cap


def _check_row_indices(indices: TensorSpec, key: tuple[int, ...], heads: int, causal: bool) -> None:
    if indices.dtype != "int32":
        raise TypeError(f"startend_row_indices must be int32 or int64, not {indices.dtype}")
    counts = (1, 2) if causal else (2, 4)
    valid = [(batch, it, key[1], count) for batch in (key[0], 1) for it in (1, key[2], heads) for count in counts]
    if not any(same_shape(indices.shape, shape) for shape in valid):
        raise ValueError(
            f"startend_row_indices must be [batch, 1 or key heads or heads, keys, n], where n is {counts[0]} or "
            f"{counts[1]} if causal is {causal}. For key of shape {list(key)} it cannot be {list(indices.shape)}"
        )


def _call_class(call: Call) -> object:
    (_, queries, heads, dim), (_, keys, key_heads, value_dim) = call.inputs["query"].shape, call.inputs["value"].shape
    ones = [[size == 1 for size in spec.shape] for spec in call.inputs.values()]
    lengths = size_bucket(queries), size_bucket(keys), keys % 8 == 0, size_bucket(call.inputs["query"].size)
    ranges = call.inputs["startend_row_indices"].shape[1::2] if "startend_row_indices" in call.inputs else None
    return call.options, sorted(call.features), ones, lengths, ranges, heads, key_heads, dim, value_dim


def _options(mask_grad: bool = False, **options: Any) -> steps.Options:
    return steps.Options(**options)


def _backward(grad: Tensor, query: Tensor, key: Tensor, value: Tensor, y: Tensor, scale: float, **others: Any) -> Any:
    tensors = {"query": query, "key": key, "value": value}
    tensors |= {name: others.pop(name) for name in ATTENTION.signature.inputs if name in others}
    wanted = [*_OPERANDS, *["mask"] * others.get("mask_grad", False), *["sinks"] * ("sinks" in tensors)]
    gradients = blocks.gradients(grad, tensors, _options(scale=scale, **others), wanted)
    return tuple(map(gradients.get, _with_gradients(tensors)))


def _with_gradients(inputs: Mapping[str, object]) -> list[str]:
    return [name for name in (*_OPERANDS, "mask", "sinks") if name in inputs]


def _run_backward(backward: Function, call: Call, grads: Tensors, saved: Tensors) -> Any:
    others = dict(saved)
    operands = [others.pop(name) for name in (*_OPERANDS, "y")]
    return backward(grads["y"], *operands, call.options["scale"], **others)


@define(
    "attention",
    features=["select_mask", "mixed_dtypes", "grouped_heads", "unequal_lengths", "value_dim", STRIDED],
    masks=("mask", "padding_mask"),
    without_gradient=("padding_mask",),
    may_be_strided=_OPERANDS,
    steps=("attention.matmul", "masked_softmax"),
    dtype_of_steps=lambda call: compute_dtype(*(call.inputs[name].dtype for name in _OPERANDS)),
    describe=_describe,
    call_class=_call_class,
    precisions=reference.precisions,
    sample=reference.sample_forward,
    backward=Backward(
        function=_backward,
        sample=reference.sample_backward,
        saved=lambda call: [*call.inputs, "y"],
        run=_run_backward,
        returns=lambda call: {name: call.inputs[name] for name in _with_gradients(call.inputs)},
    ),
)
def ATTENTION(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    *,
    mask: Tensor | None = None,
    padding_mask: Tensor | None = None,
    sinks: Tensor | None = None,
    startend_row_indices: Tensor | None = None,
    seed: Tensor | None = None,
    causal: bool = False,
    window: int | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    mask_grad: bool = False,
) -> Tensor:
    tensors = query, key, value, mask, padding_mask, sinks, startend_row_indices, seed
    return blocks.output(ATTENTION.named(tensors), steps.Options(scale, causal, window, softcap, dropout))
