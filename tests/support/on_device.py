"""Checks that run in a child process whose default device is a test plug-in."""

import paddle

import normdispatch as nd
from normdispatch.testing.run import run_case
from normdispatch.testing.suites import CASES, SUITES
from support.attention import check_attention


def card(index):
    return paddle.CustomPlace(paddle.get_device().partition(":")[0], index)


def check_every_op(place, dtypes=("float32", "bfloat16"), every_case=False):
    """Values, gradients and their places, for each op: in the report's cases, or in all that are shared."""
    for case in CASES.values():
        if case.dtype in dtypes and (every_case or case.name in SUITES[case.op].in_report):
            run_case(case, place)
    for dtype in dtypes:
        check_attention(dtype=dtype, place=place, causal=True)
        check_attention(1, 40, 4, dtype, frozen=("key", "mask"), place=place)
        check_attention(40, 50, 1, dtype, place=place)


def backends(op):
    stats = nd.stats()
    return {backend for name, backend in (*stats.calls, *stats.backward_calls) if name == op}


def reasons(op):
    return " | ".join(f"{f.backend} {f.phase} {f.reason}" for f in nd.stats().fallbacks if f.op == op)
