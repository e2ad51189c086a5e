"""Tecorigin's SDAA."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from paddle import Tensor

import normdispatch as nd

from .._attention import Attention, dim_of
from .._batch_norm import batch_norm
from .._entry import FLOAT16, FLOAT32, STAND_IN, Entry, Vendor, from_package
from .._limits import Limit, first_input, needs_kernel, overflows_32_bits, rank_of
from .._norms import group_norm, layer_norm
from .._system import constant, operator

_NO_EPSILON = Limit("it needs an epsilon above 0", lambda call, system: call.options.get("epsilon") == 0)
_BATCH_NORM_LIMITS = [Limit("it takes ranks 2 to 4", lambda call, system: rank_of(call) > 4), _NO_EPSILON]


def _has_too_many_channels(call: nd.Call) -> bool:
    channels = first_input(call).shape[-1 if call.options["channels_last"] else 1]
    in_sixteens, otherwise = (9216, 13_824) if call.dtype == FLOAT16 else (6656, 9216)
    return channels > (otherwise if channels % 16 else in_sixteens)


_CHANNELS = Limit(
    "it takes 6,656 float32 or 9,216 float16 channels, or 9,216 and 13,824 if they are no multiple of 16",
    lambda call, system: _has_too_many_channels(call),
)


def _load() -> Callable[..., Any]:
    norm: Callable[..., Any] = from_package("paddle_sdaa", "ops.fused_rms_norm", "paddle-sdaa")
    return norm


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    """The kernel takes float32 with the sequence first. It rounds that to float16, which suits only float16."""
    operands = [tensor.astype(FLOAT32).transpose([1, 0, 2, 3]) for tensor in (query, key, value)]
    # It ignores the flag and a mask's values, and is causal exactly when it is given a mask.
    marker = constant(1, 0.0, FLOAT32, query.place) if causal else None
    y = operator("flash_attn")(*operands, None, marker, 0.0, causal, False, True, "")[0]
    return y.transpose([1, 0, 2, 3]).astype(FLOAT16)


_ATTENTION = Attention(
    "flash_attn",
    lambda: _attend,
    [],
    [FLOAT16],
    [
        Limit("its plug-in may be always causal", lambda call, system: not call.options["causal"], before=(3, 1, 0)),
        Limit("its vendor tests only a dim of 128", lambda call, system: dim_of(call) != 128),
        needs_kernel(lambda: "flash_attn", dtype=FLOAT32),
    ],
    has_gradient=False,  # Its vendor tests the backward only with a gradient that is scaled up.
)

VENDOR = Vendor(
    "sdaa",
    "Tecorigin",
    [
        Entry("rms_norm", "custom_fused_rms_norm", _load, dtypes=[FLOAT32], limits=[overflows_32_bits("counts")]),
        *batch_norm([FLOAT32, FLOAT16], _BATCH_NORM_LIMITS),
        _ATTENTION.entry(),
    ],
    STAND_IN,
    stock=[
        layer_norm([FLOAT32], [_NO_EPSILON]),  # It reads float16 parameters as float32.
        group_norm([FLOAT32, FLOAT16], [_CHANNELS], has_gradient=False),
    ],
)
