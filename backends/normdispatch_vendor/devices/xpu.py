"""Kunlunxin's XPU, which is built into Paddle."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._attention import MASKS, SHAPES, dim_up_to, flash_attn
from .._batch_norm import batch_norm
from .._entry import BFLOAT16, FLOAT16, FLOAT32, NARROW, SIGNATURES, Entry, Vendor, from_package
from .._limits import UNTESTED_SIZE, Limit, frozen, no_gradient_with, overflows_32_bits
from .._norms import group_norm, layer_norm
from .._paddle_rms_norm import NULL_GRADIENT, fused_rms_norm, fused_rms_norm_ext
from .._softmax import fused_softmax_mask

_COMMON = [frozen("x", NULL_GRADIENT), overflows_32_bits("counts")]

_MAY_REACH_THE_CPU = Limit(
    "a device without it would get Paddle's float32 CPU kernel, which kills a process without AVX-512",
    lambda call, system: (
        call.dtype == FLOAT32
        and not system.has_avx512
        and any(("cpu", FLOAT32) in system.registry.get(name, ()) for name in ("rms_norm", "fused_rms_norm_quant"))
    ),
)
_INFERENCE_ONLY = Limit(
    "XPU_RMS_NORM_INFER_OPT drops the statistic that its backward needs",
    lambda call, system: call.needs_grad and system.is_set("XPU_RMS_NORM_INFER_OPT"),
)
_HALF_PRODUCTS = Limit(
    "XPU_PADDLE_FA_TGEMM_FLOAT16 makes it multiply bfloat16 in float16, whose range is smaller",
    lambda call, system: call.dtype == BFLOAT16 and system.is_set("XPU_PADDLE_FA_TGEMM_FLOAT16"),
)
_HALF_SUMS = Limit(
    "XPU_PADDLE_FA_TACCUM_FLOAT16 makes it sum in float16",
    lambda call, system: system.is_set("XPU_PADDLE_FA_TACCUM_FLOAT16"),
)


def _load_package() -> Callable[..., Any]:
    norm = from_package("paddle_xpu_nn", "xpu_rms_norm", "paddle_xpu")
    return lambda x, weight, epsilon: norm(x, weight, epsilon)[0]


VENDOR = Vendor(
    "xpu",
    "Kunlunxin",
    [
        fused_rms_norm(NARROW, [*_COMMON, no_gradient_with("residual"), _INFERENCE_ONLY, _MAY_REACH_THE_CPU]),
        fused_rms_norm_ext(NARROW, _COMMON),
        # Its source is closed. It comes last, and gets only what PaddleNLP gives it: rank 3, in the model's dtype.
        Entry(
            "rms_norm",
            "xpu_rms_norm",
            _load_package,
            dtypes=NARROW,
            limits=[
                *(frozen(name, "its backward is untested") for name in ("x", "weight")),
                UNTESTED_SIZE,
            ],
            rank=3,
        ),
        fused_softmax_mask([FLOAT32], [UNTESTED_SIZE]),
        *batch_norm([FLOAT32, FLOAT16], has_sums=True),
        flash_attn([*SHAPES, *MASKS], [dim_up_to(256), _HALF_SUMS, _HALF_PRODUCTS]).entry(),
    ],
    SIGNATURES,
    stock=[layer_norm(), group_norm()],
)
