"""Paddle's own RMSNorm functions, which several devices implement."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor

from ._entry import NARROW, Entry
from ._limits import INT32_MAX, Limit, first_input, frozen, needs_kernel, never, no_gradient_with, overflows_32_bits
from ._system import has_operator

NULL_GRADIENT = "its backward fails on a null pointer"
LARGE_TENSOR_FIX = (3, 1, 1)

# A row needs 4 bytes a column of shared memory, and the kernel a little over 1 KiB besides.
_COLUMNS_ON_ANY_GPU = 12_000
_SPARE_KIB = 1.125


def _is_renamed() -> bool:
    """From Paddle 3.3, "rms_norm" is another op, and a plug-in's old kernel of that name serves neither."""
    return has_operator("fused_rms_norm_quant")


def _kernel_name() -> str:
    return "fused_rms_norm_quant" if _is_renamed() else "rms_norm"


def _fused(
    x: Tensor, weight: Tensor, epsilon: float, bias: Tensor | None = None, residual: Tensor | None = None
) -> Any:
    result = paddle.incubate.nn.functional.fused_rms_norm(x, weight, bias, epsilon, x.ndim - 1, residual=residual)
    return result[0] if residual is None else (result[0], result[1])


def fused_rms_norm(
    dtypes: Sequence[str], limits: Sequence[Limit], *, has_gradient: bool = True, rank: int = 2
) -> Entry:
    present = [needs_kernel(_kernel_name), *[needs_kernel(_kernel_name, in_backward=True)] * has_gradient]
    return Entry(
        "rms_norm",
        "fused_rms_norm",
        lambda: _fused,
        dtypes=dtypes,
        has_gradient=has_gradient,
        features=["bias", "residual"],
        limits=[*limits, *present],
        rank=rank,
    )


def stub(behaviour: str) -> Entry:
    return Entry(
        "rms_norm", "fused_rms_norm", lambda: _fused, dtypes=NARROW, has_gradient=False, limits=[never(behaviour)]
    )


def cuda_limits(knows_shared_memory: bool) -> list[Limit]:
    """Return the limits of the CUDA kernel, which its ports share."""
    too_wide = Limit(
        f"rows of over {_COLUMNS_ON_ANY_GPU:,} columns may not fit shared memory, and are then left unwritten",
        lambda call, system: first_input(call).shape[-1] > _COLUMNS_ON_ANY_GPU,
        before=LARGE_TENSOR_FIX if knows_shared_memory else None,
    )
    too_wide_for_device = Limit(
        "a row must fit the device's shared memory, at 4 bytes a column",
        lambda call, system: (
            first_input(call).shape[-1] > 256 * (system.shared_memory_kib(call.device_id) - _SPARE_KIB)
        ),
        since=LARGE_TENSOR_FIX,
    )
    return [
        frozen("weight", NULL_GRADIENT),
        frozen("x", NULL_GRADIENT),
        no_gradient_with("bias"),
        no_gradient_with("residual"),
        overflows_32_bits("offsets", before=LARGE_TENSOR_FIX),
        Limit(
            "with a residual, its 32-bit offsets overflow past 2^31 - 1 elements",
            lambda call, system: "residual" in call.features and first_input(call).size > INT32_MAX,
        ),
        too_wide,
        *[too_wide_for_device] * knows_shared_memory,
    ]


def _functional(x: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
    result = paddle.nn.functional.rms_norm(x, x.shape[-1:], weight, epsilon)
    return result if isinstance(result, Tensor) else result[0]


# A function that an older Paddle lacks is a refusal. As a MissingError it would be a problem in every report.
FUNCTIONAL = Entry(
    "rms_norm",
    "F.rms_norm",
    lambda: _functional,
    dtypes=NARROW,
    features=["no_weight"],
    limits=[
        Limit("the function is absent, or does not reach this kernel", lambda call, system: True, before=(3, 3, 1)),
        needs_kernel(lambda: "rms_norm"),
        needs_kernel(lambda: "rms_norm", in_backward=True),
    ],
)


def _ext(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return paddle.incubate.nn.functional.fused_rms_norm_ext(x, weight, epsilon)[0]


def fused_rms_norm_ext(dtypes: Sequence[str], limits: Sequence[Limit]) -> Entry:
    present = [needs_kernel(lambda: "fused_rms_norm_ext", in_backward) for in_backward in (False, True)]
    return Entry("rms_norm", "fused_rms_norm_ext", lambda: _ext, dtypes=dtypes, limits=[*limits, *present])
