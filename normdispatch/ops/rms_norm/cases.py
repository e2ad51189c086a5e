"""The calls that every RMSNorm kernel must get right, with their answers."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from normdispatch.dtypes import FLOATS, Array, compute_dtype, promote, round_values
from normdispatch.ops.case import Arrays, Expected, Suite
from normdispatch.ops.estimates import ColumnSum
from normdispatch.ops.rms_norm import reference


@dataclass(frozen=True)
class Case:
    name: str
    shape: tuple[int, ...]
    dtypes: dict[str, str]  # This has each tensor that is present, by argument name.
    options: dict[str, Any] = field(default_factory=dict)
    frozen: tuple[str, ...] = ()
    spread: float = 1.0
    unaligned: bool = False

    @property
    def op(self) -> str:
        return "add_rms_norm" if "residual" in self.dtypes else "rms_norm"

    @property
    def dtype(self) -> str:
        return self.dtypes["x"]

    @property
    def trainable(self) -> tuple[str, ...]:
        return tuple(name for name in self.dtypes if name not in self.frozen)

    def arrays(self) -> dict[str, Array]:
        random = np.random.default_rng(0)
        arrays = {}
        for name, dtype in self.dtypes.items():
            is_data = name in ("x", "residual")
            values = self.spread * random.standard_normal(self.shape) if is_data else random.normal(1, 0.5, self.width)
            arrays[name] = round_values(values, dtype)
        return arrays

    @property
    def width(self) -> int:
        return self.shape[-1]

    def expected_forward(self, arrays: Arrays) -> dict[str, Expected]:
        h, factor, epsilon, round_to = self._operands(arrays)
        bias = arrays.get("bias", np.zeros(1))
        normalised = h * reference.inverse_rms(h, epsilon)
        y = reference.forward(normalised, factor, bias, round_to)
        unrounded = reference.forward(normalised, factor, bias, None).value if self._is_narrowed else None
        expected = {"y": Expected(*y, self.options.get("out_dtype", self.dtype), round_to or self._wide, unrounded)}
        if "residual" in arrays:
            expected["total"] = Expected(h, np.abs(h), self._total_dtype, self._wide)
        return {name: it.shaped(self.shape) for name, it in expected.items()}

    def expected_backward(self, arrays: Arrays, outputs: Arrays, grads: Arrays) -> dict[str, Expected]:
        h, factor, epsilon, round_to = self._operands(arrays)
        grad, total_grad = (grads.get(name, np.zeros(self.width)).reshape(-1, self.width) for name in ("y", "total"))
        inverse = reference.inverse_rms(h, epsilon)
        dx = reference.input_gradient(grad * factor, h * inverse, inverse, total_grad)
        dweight, dbias = ColumnSum(self.width), ColumnSum(self.width)
        reference.add_weight_gradient(dweight, grad, h * inverse, round_to)
        dbias.add(grad)
        estimates = {"x": dx, "residual": dx, "weight": dweight.estimate(), "bias": dbias.estimate()}
        rounded_to = {name: round_to if name == "weight" and round_to else self._wide for name in self.dtypes}
        expected = {name: Expected(*estimates[name], dtype, rounded_to[name]) for name, dtype in self.dtypes.items()}
        if self._is_narrowed and self.dtypes.get("weight") == self._wide:
            unrounded = (grad * h * inverse).sum(0)
            expected["weight"] = expected["weight"]._replace(unrounded=unrounded)
        return {name: it.shaped(arrays[name].shape) for name, it in expected.items()}

    @property
    def _is_narrowed(self) -> bool:
        return self.options.get("round_to") not in (None, self._wide, "float64")

    def _operands(self, arrays: Arrays) -> tuple[Array, Array, float, str | None]:
        h = arrays["x"]
        if "residual" in arrays:
            h = reference.add(h, arrays["residual"], self._total_dtype).value
        factor = arrays.get("weight", np.ones(1)) + self.options.get("weight_offset", 0.0)
        return h.reshape(-1, self.width), factor, self.options.get("epsilon", 1e-6), self.options.get("round_to")

    @property
    def _total_dtype(self) -> str:
        return promote(self.dtype, self.dtypes["residual"])

    @property
    def _wide(self) -> str:
        return compute_dtype(self.options.get("out_dtype"), *self.dtypes.values())


def _cases(dtype: str) -> list[Case]:
    plain = {"x": dtype, "weight": dtype}
    full = {**plain, "bias": dtype, "residual": dtype}
    other = "bfloat16" if dtype == "float32" else "float32"
    shapes = [(1, 1), (3,), (5, 7), (2, 3, 64), (2, 2, 3, 129), (37, 576), (1031, 128), (70, 4096), (2, 70001)]
    return [
        *(Case("x".join(map(str, shape)), shape, plain) for shape in shapes),
        Case("frozen_weight", (9, 100), plain, frozen=("weight",)),
        Case("frozen_x", (9, 100), plain, frozen=("x",)),
        Case("inference", (9, 100), plain, frozen=("x", "weight")),
        Case("no_weight", (9, 100), {"x": dtype}),
        Case("bias", (9, 100), {**plain, "bias": dtype}),
        Case("bias_inference", (9, 100), {**plain, "bias": dtype}, frozen=("x", "weight", "bias")),
        Case("bias_alone", (9, 100), {"x": dtype, "bias": dtype}, frozen=("x",)),
        Case("residual", (9, 100), {**plain, "residual": dtype}),
        Case("residual_inference", (9, 100), {**plain, "residual": dtype}, frozen=("x", "weight", "residual")),
        Case("residual_frozen_x", (9, 100), full, frozen=("x", "bias")),
        Case("residual_large", (300, 1000), full),
        Case("residual_other_dtype", (9, 100), {**plain, "residual": other}),
        Case("weight_other_dtype", (9, 100), {"x": dtype, "weight": other}),
        Case("weight_offset", (9, 100), plain, {"weight_offset": 1.0}),
        Case("round_to_bfloat16", (9, 100), plain, {"round_to": "bfloat16"}),
        Case("round_to_float16", (9, 100), plain, {"round_to": "float16"}),
        Case("out_dtype", (9, 100), plain, {"out_dtype": other}),
        Case("large_epsilon", (9, 100), plain, {"epsilon": 0.5}),
        Case("squares_beyond_float16", (9, 100), plain, spread=1000.0),
        Case("epsilon_dominates", (9, 100), plain, spread=1e-3, options={"epsilon": 1e-5}),
        Case("unaligned", (9, 128), plain, unaligned=True),
        Case("residual_unaligned", (9, 128), full, unaligned=True),
        Case("every_option", (33, 203), full, {"weight_offset": 1.0, "round_to": "bfloat16", "out_dtype": other}),
    ]


CASES = [case for dtype in FLOATS for case in _cases(dtype)]


def _suite(function: str, in_report: tuple[str, ...], *tensors: str) -> Suite:
    dtypes = dict.fromkeys(("x", "weight", *tensors), "float32")
    timed, full = Case("timed", (128, 4096), dtypes), Case("full", (9, 8), dtypes | {"bias": "float32"})
    cases = [case for case in CASES if case.op == function]
    return Suite("rms_norm", f"normdispatch.ops.rms_norm.op:{function}", cases, in_report, timed, full)


SUITES = {
    "rms_norm": _suite("rms_norm", ("5x7", "37x576", "70x4096", "2x70001", "frozen_weight", "frozen_x", "inference")),
    "add_rms_norm": _suite(
        "add_rms_norm", ("residual", "residual_inference", "residual_frozen_x", "residual_large"), "residual"
    ),
}
