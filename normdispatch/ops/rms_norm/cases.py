"""The calls that every RMSNorm kernel must get right, as data."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from normdispatch.dispatch.dtypes import FLOATS, Array, round_values


@dataclass(frozen=True)
class Case:
    name: str
    shape: tuple[int, ...]
    dtypes: dict[str, str]  # of the tensors present, by argument name
    options: dict[str, Any] = field(default_factory=dict)
    frozen: tuple[str, ...] = ()
    spread: float = 1.0

    def __str__(self) -> str:
        return f"{self.name}-{self.dtypes['x']}"

    def arrays(self) -> dict[str, Array]:
        """Seeded inputs, as float64 values that their dtypes hold exactly."""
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
        Case("bias_alone", (9, 100), {"x": dtype, "bias": dtype}, frozen=("x",)),
        Case("residual", (9, 100), {**plain, "residual": dtype}),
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
        Case("every_option", (33, 203), full, {"weight_offset": 1.0, "round_to": "bfloat16", "out_dtype": other}),
    ]


CASES = [case for dtype in FLOATS for case in _cases(dtype)]
