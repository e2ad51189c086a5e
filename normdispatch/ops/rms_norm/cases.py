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
    centre: float = 0.0

    kernel_op = "rms_norm"
    default_epsilon = 1e-6

    @property
    def op(self) -> str:
        return f"add_{self.kernel_op}" if "residual" in self.dtypes else self.kernel_op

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
            if name in ("weight", "bias"):
                values = random.normal(1, 0.5, self.width)
            else:
                values = (3 if name == "gate" else self.spread) * random.standard_normal(self.shape)
                values += self.centre * (name == "x")
            arrays[name] = round_values(values, dtype)
        return arrays

    @property
    def width(self) -> int:
        return self.shape[-1]

    def expected_forward(self, arrays: Arrays) -> dict[str, Expected]:
        round_to, h = self.options.get("round_to"), self._input(arrays)
        unrounded = self._rows(arrays, round_to=None).y(None).value if self._is_narrowed else None
        y = self._rows(arrays).y(None)
        expected = {"y": Expected(*y, self.options.get("out_dtype", self.dtype), round_to or self._wide, unrounded)}
        if "residual" in arrays:
            expected["total"] = Expected(h, np.abs(h), self._total_dtype, self._wide)
        return {name: it.shaped(self.shape) for name, it in expected.items()}

    def expected_backward(self, arrays: Arrays, outputs: Arrays, grads: Arrays) -> dict[str, Expected]:
        given = {**arrays, "grad": grads["y"], **({"total_grad": grads["total"]} if "total" in grads else {})}
        rows, round_to = self._rows(given), self.options.get("round_to")
        dweight, dbias, dx = ColumnSum(self.width), ColumnSum(self.width), rows.dx(None)
        dweight.add(*rows.dweight_terms(None))
        dbias.add(*rows.dbias_terms(None))
        estimates = {"x": dx, "residual": dx, "weight": dweight.estimate(), "bias": dbias.estimate()}
        estimates |= {"gate": rows.dgate(None)} if "gate" in arrays else {}
        rounded_to = {name: round_to if name in ("weight", "gate") and round_to else self._wide for name in self.dtypes}
        expected = {name: Expected(*estimates[name], dtype, rounded_to[name]) for name, dtype in self.dtypes.items()}
        if self._is_narrowed and self.dtypes.get("weight") == self._wide:
            unrounded = self._rows(given, round_to=None).dweight_terms(None).value.sum(0)
            expected["weight"] = expected["weight"]._replace(unrounded=unrounded)
        return {name: it.shaped(arrays[name].shape) for name, it in expected.items()}

    @property
    def _is_narrowed(self) -> bool:
        return self.options.get("round_to") not in (None, self._wide, "float64")

    def _input(self, arrays: Arrays) -> Array:
        return (
            round_values(arrays["x"] + arrays["residual"], self._total_dtype) if "residual" in arrays else arrays["x"]
        )

    def _rows(self, arrays: Arrays, **changes: Any) -> reference.Rows:
        """All the rows are one block."""
        rows = {name: it.reshape(-1, self.width) for name, it in {**arrays, "h": self._input(arrays)}.items()}
        options = {"epsilon": self.default_epsilon, **self.options, **changes}
        return reference.Rows(lambda name, block: rows.get(name), [None], options, self.kernel_op == "layer_norm")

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
    gated, every_option = {**plain, "gate": dtype}, {"weight_offset": 1.0, "round_to": "bfloat16", "out_dtype": other}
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
        Case("gate", (9, 100), gated),
        Case("gate_inference", (9, 100), gated, frozen=tuple(gated)),
        Case("gate_frozen", (9, 100), gated, frozen=("gate",)),
        Case("gate_alone", (9, 100), {"x": dtype, "gate": dtype}, frozen=("x",)),
        Case("gate_large", (300, 1000), {**plain, "bias": dtype, "gate": dtype}),
        Case("gate_other_dtype", (9, 100), {**plain, "gate": other}),
        Case("gate_unaligned", (9, 128), gated, unaligned=True),
        Case("gate_every_option", (33, 203), {**plain, "bias": dtype, "gate": dtype}, every_option),
        Case("every_option", (33, 203), full, every_option),
    ]


CASES = [case for dtype in FLOATS for case in _cases(dtype)]


def _suite(function: str, in_report: tuple[str, ...], *tensors: str) -> Suite:
    dtypes = dict.fromkeys(("x", "weight", *tensors), "float32")
    timed, full = Case("timed", (128, 4096), dtypes), Case("full", (9, 8), dtypes | {"bias": "float32"})
    cases = [case for case in CASES if case.op == function]
    return Suite("rms_norm", f"normdispatch.ops.rms_norm.op:{function}", cases, in_report, timed, full)


SUITES = {
    "rms_norm": _suite(
        "rms_norm", ("5x7", "37x576", "70x4096", "2x70001", "frozen_weight", "frozen_x", "inference", "gate")
    ),
    "add_rms_norm": _suite(
        "add_rms_norm", ("residual", "residual_inference", "residual_frozen_x", "residual_large"), "residual"
    ),
}
