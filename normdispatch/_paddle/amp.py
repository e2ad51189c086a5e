"""The dtype in which `auto_cast` would run one of Paddle's ops. Our own ops are not cast."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor
from paddle.base import core

from normdispatch._paddle.symbols import CORE, needs


@needs(
    *(CORE + name for name in ("_get_amp_attrs", "_get_amp_op_list", "AmpLevel")),
    *(f"{CORE}AmpAttrs.{name}" for name in ("_amp_level", "_amp_dtype", "_use_promote")),
    otherwise=lambda op, *tensors: None,
)
def auto_cast_dtype(op: str, *tensors: Tensor | None) -> Any:
    """Return None outside `auto_cast`. An op on neither list runs in float32 if one of `tensors` has that dtype."""
    amp = core._get_amp_attrs()
    level = amp._amp_level
    if level == core.AmpLevel.O0 or any(it is not None and it.dtype == paddle.float64 for it in tensors):
        return None
    allowed, blocked = core._get_amp_op_list()
    promotes = op not in allowed and (level != core.AmpLevel.O2 or amp._use_promote)
    is_promoted = promotes and any(it is not None and it.dtype == paddle.float32 for it in tensors)
    if op in blocked or is_promoted or (promotes and level == core.AmpLevel.OD):
        return paddle.float32
    return getattr(paddle, amp._amp_dtype)
