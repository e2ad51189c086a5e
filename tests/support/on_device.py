"""Checks that run in a child process whose default device is a test plug-in."""

import paddle

import normdispatch as nd
from normdispatch.ops.batch_norm.cases import CASES as BATCH_NORM_CASES
from normdispatch.ops.masked_mean.cases import CASES as MEAN_CASES
from normdispatch.ops.masks.cases import CASES as MASK_CASES
from normdispatch.ops.rms_norm.cases import CASES as RMS_NORM_CASES
from support import batch_norm, masks, rms_norm
from support.attention import check_attention


def card(index):
    return paddle.CustomPlace(paddle.get_device().partition(":")[0], index)


def check_every_op(place, dtypes=("float32", "bfloat16")):
    """Values, gradients and their places, for the shared cases of each op."""
    for case in RMS_NORM_CASES:
        if case.dtypes["x"] in dtypes:
            rms_norm.check_case(case, place)
    checks = masks.check_case, masks.check_mean_case, batch_norm.check_case
    for check, cases in zip(checks, (MASK_CASES, MEAN_CASES, BATCH_NORM_CASES), strict=True):
        for case in cases:
            if case.dtype in dtypes:
                check(case, place)
    for dtype in dtypes:
        check_attention(dtype=dtype, place=place, causal=True)
        check_attention(1, 40, 4, dtype, frozen=("key", "mask"), place=place)
        check_attention(40, 50, 1, dtype, place=place)


def backends(op):
    stats = nd.stats()
    return {backend for name, backend in (*stats.calls, *stats.backward_calls) if name == op}


def reasons(op):
    return " | ".join(f"{f.backend} {f.phase} {f.reason}" for f in nd.stats().fallbacks if f.op == op)
