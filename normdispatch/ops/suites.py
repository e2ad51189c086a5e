"""Each op's cases, for the tests, `check` and `report`. Nothing here needs Paddle."""

from __future__ import annotations

import difflib
from collections.abc import Sequence
from typing import NamedTuple

from normdispatch.ops.batch_norm import cases as batch_norm
from normdispatch.ops.case import AnyCase
from normdispatch.ops.masked_mean import cases as masked_mean
from normdispatch.ops.masks import cases as masks
from normdispatch.ops.matmul import cases as matmul
from normdispatch.ops.rms_norm import cases as rms_norm


class Suite(NamedTuple):
    kernel_op: str  # the op of the kernels that serve it, or the family of its steps
    function: str  # "module:name"
    source: Sequence[AnyCase]
    in_report: tuple[str, ...]  # by name: several sizes, and frozen inputs
    timed: AnyCase  # for `report --bench`


def _mask_suite(op: str) -> Suite:
    names = "3x7", "1x9x1x129", "1x4x300x300", "shared_by_heads", "only_the_mask_trains", "inference", "every_mask"
    timed = masks.Case(op, "timed", (1, 8, 256, 256), "float32", masks.Mask((1, 1, 256, 256), "float32"))
    return Suite(op, f"normdispatch.ops.masks.functional:{op}", masks.CASES, names, timed)


def _rms_norm_suite(op: str, names: tuple[str, ...], *tensors: str) -> Suite:
    timed = rms_norm.Case("timed", (128, 4096), dict.fromkeys(("x", "weight", *tensors), "float32"))
    return Suite("rms_norm", f"normdispatch.ops.rms_norm.functional:{op}", rms_norm.CASES, names, timed)


SUITES = {
    "rms_norm": _rms_norm_suite(
        "rms_norm", ("5x7", "37x576", "70x4096", "2x70001", "frozen_weight", "frozen_x", "inference")
    ),
    "add_rms_norm": _rms_norm_suite(
        "add_rms_norm", ("residual", "residual_inference", "residual_frozen_x", "residual_large"), "residual"
    ),
    "mask_add": _mask_suite("mask_add"),
    "masked_softmax": _mask_suite("masked_softmax"),
    "attention.matmul": Suite(
        "attention.matmul",
        "normdispatch.ops.matmul.definition:matmul",
        matmul.CASES,
        ("scores", "decoding", "large_values", "frozen_a", "frozen_b"),
        matmul.Case("timed", (1, 8, 256, 64, 256), "float32", True),
    ),
    "masked_mean": Suite(
        "masked_mean",
        "normdispatch.ops.masked_mean.functional:masked_mean",
        masked_mean.CASES,
        ("losses", "more_than_float16_can_count", "nothing_kept"),
        masked_mean.Case("timed", (8, 2048), "float32"),
    ),
    "batch_norm": Suite(
        "batch_norm",
        "normdispatch.ops.batch_norm.functional:batch_norm",
        batch_norm.CASES,
        ("37x5", "8x64x14x14", "8x64x14x14_last", "train_frozen_x", "train_frozen_weight", "eval", "eval_all_frozen"),
        batch_norm.Case("timed", (8, 64, 28, 28), "float32"),
    ),
}


def case_name(case: AnyCase) -> str:
    return f"{case.op}/{case.name}-{case.dtype}"


CASES = {case_name(case): case for op, suite in SUITES.items() for case in suite.source if case.op == op}


def find_case(name: str) -> AnyCase:
    key = str(name).strip().lower()
    if key not in CASES:
        nearest = difflib.get_close_matches(key, CASES, 3, 0)
        raise ValueError(f"there is no case {name!r}; the nearest are {', '.join(nearest)}")
    return CASES[key]
