"""The calls that every GroupNorm kernel must get right, with their answers."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from normdispatch.dtypes import FLOATS, Array, compute_dtype, round_values
from normdispatch.ops.case import Arrays, Expected, Suite
from normdispatch.ops.estimates import ColumnSum, Estimate
from normdispatch.ops.group_norm import reference


@dataclass(frozen=True)
class Case:
    name: str
    shape: tuple[int, ...]  # The channels are on axis 1, whatever the layout.
    groups: int | None  # None makes it a call of instance_norm.
    dtype: str
    channels_last: bool = False
    activation: str | None = None
    absent: tuple[str, ...] = ()
    frozen: tuple[str, ...] = ()
    parameter_dtype: str | None = None
    centre: float = 0.5
    spread: float = 2.0
    epsilon: float = 1e-5
    unaligned: bool = False

    @property
    def op(self) -> str:
        return "instance_norm" if self.groups is None else "group_norm"

    @property
    def dtypes(self) -> dict[str, str]:
        names = [name for name in ("weight", "bias") if name not in self.absent]
        return {"x": self.dtype, **dict.fromkeys(names, self.parameter_dtype or self.dtype)}

    @property
    def trainable(self) -> tuple[str, ...]:
        return tuple(name for name in self.dtypes if name not in self.frozen)

    @property
    def options(self) -> dict[str, Any]:
        options = {"epsilon": self.epsilon, "data_format": "NHWC" if self.channels_last else "NCHW"}
        return options if self.groups is None else {"num_groups": self.groups, **options, "activation": self.activation}

    def arrays(self) -> dict[str, Array]:
        """Each channel has a mean of its own, so that a kernel which mixes the groups up fails."""
        random, channels = np.random.default_rng(0), self.shape[1]
        x = self.centre + self.spread * (random.standard_normal(self._moved) + random.normal(0, 0.5, channels))
        arrays = {"x": self._laid_out(x), "weight": random.normal(1, 0.5, channels)}
        arrays["bias"] = random.normal(0, 0.5, channels)
        return {name: round_values(np.ascontiguousarray(arrays[name]), dtype) for name, dtype in self.dtypes.items()}

    def expected_forward(self, arrays: Arrays) -> dict[str, Expected]:
        return {"y": self._like_x(self._reference(arrays).y(None))}

    def expected_backward(self, arrays: Arrays, outputs: Arrays, grads: Arrays) -> dict[str, Expected]:
        groups = self._reference({**arrays, "grad": grads["y"]})
        expected = {"x": self._like_x(groups.dx(None))}
        for name, terms in (("weight", groups.dweight_terms), ("bias", groups.dbias_terms)):
            if name in self.trainable:
                total = ColumnSum(self.shape[1])
                total.add(*(it.swapaxes(1, 2).reshape(-1, self.shape[1]) for it in terms(None)))
                expected[name] = Expected(*total.estimate(), self.dtypes[name], compute_dtype(*self.dtypes.values()))
        return expected

    @property
    def _moved(self) -> tuple[int, ...]:
        return self.shape[0], *self.shape[2:], self.shape[1]

    def _laid_out(self, channels_last: Array) -> Array:
        return channels_last if self.channels_last else np.moveaxis(channels_last, -1, 1)

    def _reference(self, arrays: Arrays) -> reference.Groups:
        """All the groups are one block, of the shape [batch, groups, positions, channels of a group]."""
        count = self.groups or self.shape[1]
        grouped: dict[str, Array] = {name: it.reshape(count, 1, -1) for name, it in arrays.items() if it.ndim == 1}
        for name, values in arrays.items():
            if values.ndim > 1:
                moved = values if self.channels_last else np.moveaxis(values, 1, -1)
                grouped[name] = moved.reshape(self.shape[0], -1, count, self.shape[1] // count).swapaxes(1, 2)
        options = {"epsilon": self.epsilon, "activation": self.options.get("activation")}
        return reference.Groups(lambda name, block: grouped.get(name), [None], options)

    def _like_x(self, estimate: Estimate) -> Expected:
        value, scale = (self._laid_out(it.swapaxes(1, 2).reshape(self._moved)) for it in estimate)
        return Expected(value, scale, self.dtype, compute_dtype(*self.dtypes.values()))


def _cases(dtype: str, channels_last: bool) -> list[Case]:
    def case(name: str, shape: tuple[int, ...] = (3, 18, 3, 5), groups: int | None = 3, **fields: Any) -> Case:
        return Case(name, shape, groups, dtype, channels_last, **fields)

    everything, other = ("x", "weight", "bias"), "bfloat16" if dtype == "float32" else "float32"
    shapes = {(3, 2): 2, (37, 6): 2, (5, 4, 11): 1, (2, 6, 2, 3, 4): 2, (1, 2, 190, 191): 1, (2, 64, 14, 14): 32}
    cases = [
        *(case("x".join(map(str, shape)), shape, groups) for shape, groups in shapes.items()),
        *(case(f"frozen_{name}", frozen=(name,)) for name in everything),
        case("inference", frozen=everything),
        case("no_weight", absent=("weight",)),
        case("no_bias", absent=("bias",)),
        case("no_parameters", absent=("weight", "bias")),
        case("parameters_other_dtype", parameter_dtype=other),
        case("silu", activation="silu"),
        case("silu_inference", activation="silu", frozen=everything),
        case("silu_frozen_parameters", (1, 40, 16, 16), 4, activation="silu", frozen=("weight", "bias")),
        case("silu_no_parameters", activation="silu", absent=("weight", "bias")),
        case("large_mean", (2, 4, 32, 32), 2, centre=1e4 if dtype in ("float32", "float64") else 30.0, spread=1.0),
        case("squares_beyond_float16", spread=1000.0),
        case("large_epsilon", epsilon=0.5),
        case("unaligned", (2, 16, 4, 8), 2, unaligned=True),
        case("images", groups=None),
        case("weight_alone", (2, 5, 130), None, absent=("bias",), frozen=("x",)),
        case("plain", (2, 3, 2, 3, 4), None, absent=("weight", "bias")),
    ]
    return [replace(it, name=f"{it.name}_last") for it in cases if len(it.shape) > 2] if channels_last else cases


CASES = [case for dtype in FLOATS for channels_last in (False, True) for case in _cases(dtype, channels_last)]


def _suite(function: str, groups: int | None, in_report: tuple[str, ...]) -> Suite:
    timed, full = Case("timed", (2, 64, 32, 32), groups, "float32"), Case("full", (3, 4, 5), groups, "float32")
    cases = [case for case in CASES if case.op == function]
    return Suite("group_norm", f"normdispatch.ops.group_norm.op:{function}", cases, in_report, timed, full)


SUITES = {
    "group_norm": _suite(
        "group_norm", 2, ("2x64x14x14", "2x64x14x14_last", "large_mean", "no_weight", "frozen_x", "silu")
    ),
    "instance_norm": _suite("instance_norm", None, ("images", "images_last", "weight_alone")),
}
