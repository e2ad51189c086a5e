"""Tecorigin's SDAA."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from paddle import Tensor

from .._attention import Attention, dim_of
from .._batch_norm import batch_norm
from .._entry import FLOAT16, FLOAT32, STAND_IN, Entry, Vendor, from_package
from .._limits import Limit, needs_kernel, overflows_32_bits, rank_of
from .._norms import layer_norm
from .._system import operator

_NO_EPSILON = Limit("it needs an epsilon above 0", lambda call, system: call.options.get("epsilon") == 0)
_BATCH_NORM_LIMITS = [Limit("it takes ranks 2 to 4", lambda call, system: rank_of(call) > 4), _NO_EPSILON]


def _load() -> Callable[..., Any]:
    norm: Callable[..., Any] = from_package("paddle_sdaa", "ops.fused_rms_norm", "paddle-sdaa")
    return norm


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    """The kernel takes float32 with the sequence first. It rounds that to float16, which suits only float16."""
    operands = [tensor.astype(FLOAT32).transpose([1, 0, 2, 3]) for tensor in (query, key, value)]
    y = operator("flash_attn")(*operands, None, None, 0.0, True, False, True, "")[0]
    return y.transpose([1, 0, 2, 3]).astype(FLOAT16)


_ATTENTION = Attention(
    "flash_attn",
    lambda: _attend,
    [],
    [FLOAT16],
    [
        Limit("it is always causal", lambda call, system: not call.options["causal"]),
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
    stock=[layer_norm([FLOAT32], [_NO_EPSILON])],  # It reads float16 parameters as float32.
)
