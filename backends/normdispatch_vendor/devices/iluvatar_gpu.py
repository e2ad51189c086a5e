"""Iluvatar's GPUs. Their fused_rms_norm_ext reads only the first two axes, and is never called."""

from __future__ import annotations

from .._attention import SHAPES, flash_attn
from .._batch_norm import batch_norm
from .._entry import FLOAT16, FLOAT32, NARROW, STAND_IN, Vendor
from .._limits import Limit
from .._paddle_rms_norm import cuda_limits, fused_rms_norm
from .gpu import CUDNN_LIMITS, FLASH_LIMITS, LARGE_BATCH, NORMS, SMALL_EPSILON

_OLDER_LIBRARY = Limit(
    "with FLAGS_enable_ixattnbkd off it waits for the device, which breaks a graph's capture",
    lambda call, system: not system.flag("FLAGS_enable_ixattnbkd", True),
)
# It gets no mask, because it would wait to read the mask's least value, which breaks a graph's capture too.
_FLASH = flash_attn(SHAPES, [*FLASH_LIMITS, _OLDER_LIBRARY])

VENDOR = Vendor(
    "iluvatar_gpu",
    "Iluvatar",
    [
        fused_rms_norm(NARROW, cuda_limits(knows_shared_memory=False)),
        *batch_norm([FLOAT32, FLOAT16], [*CUDNN_LIMITS, SMALL_EPSILON], statistics_limits=[LARGE_BATCH], has_sums=True),
        _FLASH.entry(),
    ],
    STAND_IN,
    stock=NORMS,
)
