"""Enflame's GCU. Its custom ops have no gradient, and Paddle would cut the graph there without a word."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._attention import MASKS, SHAPES, Attention, Run, dim_up_to, mask_heads
from .._batch_norm import batch_norm
from .._entry import FLOAT16, FLOAT32, STAND_IN, Entry, Vendor, custom_op
from .._limits import UNTESTED_SIZE, Limit, rank_of
from .._norms import layer_norm
from .._paddle_rms_norm import stub

_DTYPES = (FLOAT32, FLOAT16)  # its batch norm takes float64 too, but computes in float32

# Both limits are those of the precompiled kernels, which are the default.
_CHANNELS_LAST = Limit(
    "it ignores channels last", lambda call, system: call.options["channels_last"] and rank_of(call) > 2
)
_NO_BACKWARD = Limit("its backward is registered, but raises", lambda call, system: call.needs_grad)
# The row norms need no such limit, since they reshape x first and that restores the order.
_PRIVATE_ORDER = Limit(
    "with PADDLE_ENABLE_TRANSPOSE_OPT=true a tensor of rank 4 may be in a private order, which it ignores",
    lambda call, system: rank_of(call) == 4 and system.variable("PADDLE_ENABLE_TRANSPOSE_OPT") == "true",
)


def _load() -> Callable[..., Any]:
    norm = custom_op("rms_norm_gcu")
    return lambda x, weight, epsilon: norm(x, weight, epsilon)[0]


def _load_with_residual() -> Callable[..., Any]:
    norm = custom_op("fused_add_rms_norm_op")
    return lambda x, weight, epsilon, residual: tuple(norm(x, residual, weight, epsilon))


def _load_attention() -> Run:
    """The op ignores its causal flag, so that is always part of the mask."""
    attend = custom_op("fused_sdp_flash_attention_gcu")
    return lambda query, key, value, mask, causal, scale: attend(query, key, value, mask, 0.0, False, True)[0]


_ATTENTION = Attention(
    "fused_sdp_flash_attention_gcu",
    _load_attention,
    [*SHAPES, *MASKS],
    [FLOAT16],
    [dim_up_to(512), Limit("the heads must share the mask", lambda call, system: mask_heads(call) > 1), _PRIVATE_ORDER],
    has_gradient=False,
    needs_mask=True,
)

VENDOR = Vendor(
    "gcu",
    "Enflame",
    [
        Entry("rms_norm", "rms_norm_gcu", _load, dtypes=_DTYPES, has_gradient=False, limits=[UNTESTED_SIZE]),
        Entry(
            "rms_norm",
            "fused_add_rms_norm_op",
            _load_with_residual,
            dtypes=_DTYPES,
            has_gradient=False,
            features=["residual"],
            limits=[Limit("it needs a residual", lambda call, system: "residual" not in call.features), UNTESTED_SIZE],
        ),
        stub("it is a stub that returns uninitialised memory"),
        *batch_norm(_DTYPES, [_CHANNELS_LAST, _PRIVATE_ORDER], backward_limits=[_NO_BACKWARD]),
        _ATTENTION.entry(),
    ],
    STAND_IN,
    stock=[layer_norm(_DTYPES, has_gradient=False)],  # Its backward is registered, but raises.
)
