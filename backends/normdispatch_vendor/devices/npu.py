"""Huawei's Ascend."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor

from .._attention import MASKS, SHAPES, Attention, Run, dim_up_to, lengths
from .._batch_norm import batch_norm
from .._entry import FLOAT16, FLOAT32, NARROW, STAND_IN, Entry, MissingError, Vendor, custom_op
from .._limits import UNTESTED_SIZE, Limit, rank_of
from .._norms import group_norm, layer_norm
from .._paddle_rms_norm import stub
from .._system import custom_op_argument_count

_STORAGE_FORMAT = Limit(
    "with FLAGS_npu_storage_format it raises for channels last, and gives results in a private layout",
    lambda call, system: system.flag("FLAGS_npu_storage_format"),
)
_PRIVATE_INPUT = Limit(
    "with FLAGS_npu_storage_format a tensor of rank 4 or more may be in a private layout, which it ignores",
    lambda call, system: rank_of(call) >= 4 and system.flag("FLAGS_npu_storage_format"),
)
_BAND = Limit("it sees at most 65,536 positions to either side", lambda call, system: max(lengths(call)) > 65_536)


def _load() -> Callable[..., Any]:
    norm = custom_op("rms_norm_npu")

    def forward(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        if weight.dtype != paddle.float32 and not weight.stop_gradient and paddle.is_grad_enabled():
            # The op gives a float32 gradient whatever the weight's dtype. The backward of these casts narrows it.
            weight = weight.astype(FLOAT32).astype(weight.dtype)
        return norm(x, weight, epsilon)[0]

    return forward


def _load_attention() -> Run:
    """Later plug-ins take three more arguments, for packed sequences."""
    attend, count = custom_op("flash_attention_npu"), custom_op_argument_count("flash_attention_npu")
    if count not in (10, 13):
        raise MissingError(f"it takes {count} arguments, and only the forms with 10 and 13 are known")
    sequences, is_packed = ((None, None), (False,)) if count == 13 else ((), ())

    def run(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
        # Without dropout, is_test only spares it the drawing of a seed. The last flag would make any mask causal.
        return attend(query, key, value, None, mask, *sequences, 0.0, causal, False, True, False, *is_packed)[0]

    return run


_ATTENTION = Attention(
    "flash_attention_npu",
    _load_attention,
    [*SHAPES, *MASKS],
    limits=[dim_up_to(256), _BAND, _PRIVATE_INPUT],
    to_mask=lambda keep, query: keep.logical_not(),  # True means hidden.
)

VENDOR = Vendor(
    "npu",
    "Huawei Ascend",
    [
        Entry("rms_norm", "rms_norm_npu", _load, dtypes=NARROW, limits=[UNTESTED_SIZE, _PRIVATE_INPUT]),
        stub("it is registered only for export, and raises"),
        # It is registered for float64 too, but keeps its statistics in float32.
        *batch_norm([FLOAT32, FLOAT16], [_STORAGE_FORMAT], has_sums=True),
        _ATTENTION.entry(),
    ],
    STAND_IN,
    stock=[
        # Its backward is not given epsilon.
        layer_norm(NARROW, [_PRIVATE_INPUT], has_gradient=False),
        # Its backward divides by the weight, and on older toolkits its forward squares float16 values in float16.
        group_norm([FLOAT32], [_PRIVATE_INPUT], has_gradient=False),
    ],
)
