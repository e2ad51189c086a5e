"""The calls that every LayerNorm kernel must get right. Their answers are RMSNorm's for a centred row."""

from __future__ import annotations

from normdispatch.dtypes import FLOATS
from normdispatch.ops.case import Suite
from normdispatch.ops.rms_norm import cases as rms_norm


class Case(rms_norm.Case):
    kernel_op = "layer_norm"
    default_epsilon = 1e-5


def _cases(dtype: str) -> list[Case]:
    plain = dict.fromkeys(("x", "weight", "bias"), dtype)
    full, small = {**plain, "residual": dtype}, (9, 100)
    other = "bfloat16" if dtype == "float32" else "float32"
    shapes = [(1, 1), (3,), (5, 7), (2, 3, 64), (2, 2, 3, 129), (37, 768), (1031, 128), (70, 4096), (2, 70001)]
    return [
        *(Case("x".join(map(str, shape)), shape, plain, centre=0.5) for shape in shapes),
        *(Case(f"frozen_{name}", small, plain, frozen=(name,)) for name in plain),
        Case("frozen_parameters", small, plain, frozen=("weight", "bias")),
        Case("inference", small, plain, frozen=tuple(plain)),
        Case("no_weight", small, {"x": dtype, "bias": dtype}),
        Case("no_bias", small, {"x": dtype, "weight": dtype}),
        Case("no_parameters", small, {"x": dtype}),
        Case("residual", small, full),
        Case("residual_inference", small, full, frozen=tuple(full)),
        Case("residual_frozen_x", small, full, frozen=("x", "bias")),
        Case("residual_large", (300, 1000), full),
        Case("residual_other_dtype", small, {**plain, "residual": other}),
        Case("parameters_other_dtype", small, {"x": dtype, "weight": other, "bias": other}),
        Case("bias_other_dtype", small, {**plain, "bias": other}),
        Case("weight_offset", small, plain, {"weight_offset": 1.0}),
        Case("out_dtype", small, plain, {"out_dtype": other}),
        Case("large_epsilon", small, plain, {"epsilon": 0.5}),
        Case("large_mean", (9, 1000), plain, centre=1e4 if dtype in ("float32", "float64") else 30.0),
        Case("squares_beyond_float16", small, plain, spread=1000.0),
        Case("epsilon_dominates", small, plain, spread=1e-3),
        Case("unaligned", (9, 128), plain, unaligned=True),
        Case("residual_unaligned", (9, 128), full, unaligned=True),
        Case("every_option", (33, 203), full, {"weight_offset": 1.0, "out_dtype": other}),
    ]


CASES = [case for dtype in FLOATS for case in _cases(dtype)]


def _suite(function: str, in_report: tuple[str, ...], *tensors: str) -> Suite:
    dtypes = dict.fromkeys(("x", "weight", "bias", *tensors), "float32")
    timed, full = Case("timed", (128, 4096), dtypes), Case("full", (9, 8), dtypes)
    cases = [case for case in CASES if case.op == function]
    return Suite("layer_norm", f"normdispatch.ops.layer_norm.op:{function}", cases, in_report, timed, full)


SUITES = {
    "layer_norm": _suite("layer_norm", ("5x7", "37x768", "2x70001", "large_mean", "frozen_x", "no_bias", "inference")),
    "add_layer_norm": _suite("add_layer_norm", ("residual", "residual_inference", "residual_frozen_x"), "residual"),
}
