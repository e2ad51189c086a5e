"""The calls that every batch norm kernel must get right, with their answers."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from normdispatch.dtypes import FLOATS, Array, compute_dtype, round_values
from normdispatch.ops.batch_norm import reference
from normdispatch.ops.case import Arrays, Expected, Suite
from normdispatch.ops.estimates import Estimate

_EPSILON, _MOMENTUM = 1e-5, 0.9


@dataclass(frozen=True)
class Case:
    name: str
    shape: tuple[int, ...]  # The channels are on axis 1, whatever the layout.
    dtype: str
    channels_last: bool = False
    training: bool = True
    absent: tuple[str, ...] = ()
    frozen: tuple[str, ...] = ()
    parameter_dtype: str | None = None  # The running statistics have it too. It is float32 or float64 by default.
    running_var_dtype: str | None = None
    centre: float = 0.5
    spread: float = 2.0
    epsilon: float = _EPSILON
    momentum: float = _MOMENTUM
    unaligned: bool = False

    op = "batch_norm"

    @property
    def trainable(self) -> tuple[str, ...]:
        return tuple(name for name in ("x", "weight", "bias") if name not in (*self.absent, *self.frozen))

    @property
    def options(self) -> dict[str, Any]:
        data_format = "NHWC" if self.channels_last else "NCHW"
        return {
            "training": self.training,
            "momentum": self.momentum,
            "epsilon": self.epsilon,
            "data_format": data_format,
        }

    @property
    def dtypes(self) -> dict[str, str]:
        names = [name for name in ("running_mean", "running_var", "weight", "bias") if name not in self.absent]
        dtypes = {"x": self.dtype, **dict.fromkeys(names, self.parameter_dtype or compute_dtype(self.dtype))}
        return dtypes | {"running_var": self.running_var_dtype or dtypes["running_var"]}

    def arrays(self) -> dict[str, Array]:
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

    def expected_forward(self, arrays: Arrays) -> dict[str, Expected]:
        return self._expected(arrays, np.zeros_like(arrays["x"]), ("y", "running_mean", "running_var"))

    def expected_backward(self, arrays: Arrays, outputs: Arrays, grads: Arrays) -> dict[str, Expected]:
        return self._expected(arrays, grads["y"], self.trainable)

    def _expected(self, arrays: Arrays, grad: Array, names: tuple[str, ...]) -> dict[str, Expected]:
        axis = -1 if self.channels_last else 1
        moved = np.moveaxis(grad, axis, -1).shape
        x, grad = (np.moveaxis(array, axis, -1).reshape(-1, self.shape[1]) for array in (arrays["x"], grad))
        results = expected_results({**arrays, "x": x}, grad, self.training, self.epsilon, self.momentum)
        for name in ("x", "y"):
            results[name] = Estimate(*(np.moveaxis(part.reshape(moved), -1, axis) for part in results[name]))
        wide = compute_dtype(self.dtype)
        return {name: Expected(*results[name], self.dtypes.get(name, self.dtype), wide) for name in names}


def expected_results(
    arrays: Arrays, grad: Array, training: bool = True, epsilon: float = _EPSILON, momentum: float = _MOMENTUM
) -> dict[str, Estimate]:
    """Estimates for y, the running statistics and each gradient. `x` and `grad` are [values, channels]."""
    x, weight, bias = arrays["x"], arrays.get("weight", np.ones(1)), arrays.get("bias", np.zeros(1))
    old = arrays["running_mean"], arrays["running_var"]
    results = {"running_mean": Estimate(old[0], 0 * old[0]), "running_var": Estimate(old[1], 0 * old[1])}
    mean, variance = old
    if training:
        batch = reference.moments([x])
        mean, variance = (estimate.value for estimate in batch)
        for name, before, new in zip(results.copy(), old, batch, strict=True):
            results[name] = Estimate(*(reference.running(before, part, momentum)[i] for i, part in enumerate(new)))
    n = reference.normalised(x, mean, variance, epsilon)
    if training:  # The mean that a kernel subtracts has an error of its own, in proportion to the spread.
        n = Estimate(n.value, n.scale + 1)
    dweight, dbias = reference.sums([(n, grad)], x.shape[1])
    share = training / len(x)
    factor = weight / np.sqrt(variance + epsilon)
    dx = reference.input_gradient(n, grad, factor, dweight.value * share, dbias.value * share)
    inherited = np.abs(factor) * (dbias.scale + n.scale * dweight.scale) * share
    dx = Estimate(dx.value, dx.scale + inherited)
    return results | {"y": reference.normalise(n, weight, bias), "x": dx, "weight": dweight, "bias": dbias}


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
        cases.append(Case("bfloat16_running_var", small, dtype, channels_last, running_var_dtype="bfloat16"))
        cases.append(Case("eval_float16_parameters", small, dtype, channels_last, False, parameter_dtype="float16"))
    if dtype in ("float32", "float64"):
        cases.append(Case("large_mean", (16, 3, 64, 64), dtype, channels_last, centre=1e4, spread=1.0))
    cases.append(Case("squares_beyond_float16", small, dtype, channels_last, spread=1000.0))
    cases.append(Case("other_epsilon_and_momentum", small, dtype, channels_last, epsilon=0.5, momentum=0.25))
    cases.append(Case("unaligned", (4, 16, 4, 8), dtype, channels_last, unaligned=True))
    return [replace(case, name=f"{case.name}_last") for case in cases] if channels_last else cases


CASES = [case for dtype in FLOATS for channels_last in (False, True) for case in _cases(dtype, channels_last)]

_IN_REPORT = "37x5", "8x64x14x14", "8x64x14x14_last", "train_frozen_x", "train_frozen_weight", "eval", "eval_all_frozen"
_TIMED, _FULL = Case("timed", (8, 64, 28, 28), "float32"), Case("full", (6, 3, 4), "float32")

SUITES = {
    "batch_norm": Suite("batch_norm", "normdispatch.ops.batch_norm.op:batch_norm", CASES, _IN_REPORT, _TIMED, _FULL)
}
