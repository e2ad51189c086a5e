"""The calls that every batch norm kernel must get right, as data."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from normdispatch.dispatch.dtypes import FLOATS, Array, compute_dtype, round_values


@dataclass(frozen=True)
class Case:
    name: str
    shape: tuple[int, ...]  # with the channels on axis 1, whatever the layout
    dtype: str
    channels_last: bool = False
    training: bool = True
    absent: tuple[str, ...] = ()
    frozen: tuple[str, ...] = ()
    parameter_dtype: str | None = None  # also of the running statistics; by default float32 or float64
    centre: float = 0.5
    spread: float = 2.0

    def __str__(self) -> str:
        return f"{self.name}-{'last' if self.channels_last else 'first'}-{self.dtype}"

    @property
    def dtypes(self) -> dict[str, str]:
        names = [name for name in ("running_mean", "running_var", "weight", "bias") if name not in self.absent]
        return {"x": self.dtype, **dict.fromkeys(names, self.parameter_dtype or compute_dtype(self.dtype))}

    def arrays(self) -> dict[str, Array]:
        """Seeded inputs, as float64 values that their dtypes hold exactly."""
        random, channels = np.random.default_rng(0), self.shape[1]
        x = random.normal(self.centre, self.spread, self.shape)
        arrays = {
            "x": np.ascontiguousarray(np.moveaxis(x, 1, -1)) if self.channels_last else x,
            "running_mean": random.normal(self.centre, 0.3, channels),
            "running_var": random.uniform(0.5, 2, channels),
            "weight": random.normal(1, 0.5, channels),
            "bias": random.normal(0, 0.5, channels),
        }
        return {name: round_values(arrays[name], dtype) for name, dtype in self.dtypes.items()}


def _cases(dtype: str, channels_last: bool) -> list[Case]:
    small = (4, 19, 3, 5)
    shapes = [(3, 1), (37, 5), (3000, 70), (5, 3, 11), small, (3, 2, 2, 3, 4), (1, 3, 130, 131), (8, 64, 14, 14)]
    variants: dict[str, dict[str, tuple[str, ...]]] = {
        "": {},
        "_frozen_x": {"frozen": ("x",)},
        "_frozen_weight": {"frozen": ("weight",)},
        "_frozen_bias": {"frozen": ("bias",)},
        "_frozen_parameters": {"frozen": ("weight", "bias")},
        "_all_frozen": {"frozen": ("x", "weight", "bias")},
        "_no_weight": {"absent": ("weight",)},
        "_no_bias": {"absent": ("bias",)},
        "_no_parameters": {"absent": ("weight", "bias")},
    }
    cases = [Case("x".join(map(str, shape)), shape, dtype, channels_last) for shape in shapes]
    for suffix, fields in variants.items():
        absent, frozen = fields.get("absent", ()), fields.get("frozen", ())
        for mode in ("train", "eval"):
            cases.append(Case(mode + suffix, small, dtype, channels_last, mode == "train", absent, frozen))
    if dtype != "float64":
        cases.append(Case("bfloat16_parameters", small, dtype, channels_last, parameter_dtype="bfloat16"))
        cases.append(Case("eval_float16_parameters", small, dtype, channels_last, False, parameter_dtype="float16"))
    if dtype in ("float32", "float64"):
        cases.append(Case("large_mean", (16, 3, 64, 64), dtype, channels_last, centre=1e4, spread=1.0))
    cases.append(Case("squares_beyond_float16", small, dtype, channels_last, spread=1000.0))
    return cases


CASES = [case for dtype in FLOATS for channels_last in (False, True) for case in _cases(dtype, channels_last)]
