"""What every op's cases have in common, and how a result is judged. Nothing here needs Paddle."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from normdispatch.dtypes import LARGEST, Array, round_values
from normdispatch.verify.tolerances import tolerance

Arrays = Mapping[str, Array]


class MismatchError(AssertionError):
    """A result that is not the right one."""


class Expected(NamedTuple):
    value: Array
    scale: Array  # It is 0 for a value that must be exact.
    dtype: str
    rounded_to: str | None = None  # This is a narrower dtype that the value passed through.
    unrounded: Array | None = None  # A kernel that skipped that rounding would give this, within the tolerance.

    def shaped(self, shape: tuple[int, ...]) -> Expected:
        unrounded = None if self.unrounded is None else np.reshape(self.unrounded, shape)
        return self._replace(
            value=np.reshape(self.value, shape), scale=np.reshape(self.scale, shape), unrounded=unrounded
        )


class AnyCase(Protocol):
    @property
    def op(self) -> str:
        """The name of its suite."""

    @property
    def name(self) -> str: ...

    @property
    def dtype(self) -> str: ...

    @property
    def dtypes(self) -> Mapping[str, str]:
        """The dtype of each tensor that is present, by argument name."""

    @property
    def trainable(self) -> tuple[str, ...]: ...

    @property
    def options(self) -> Mapping[str, Any]: ...

    @property
    def unaligned(self) -> bool:
        """Whether each tensor starts one element past an aligned address."""

    def arrays(self) -> dict[str, Array]:
        """Seeded inputs, as float64 values that their dtypes hold exactly."""

    def expected_forward(self, arrays: Arrays) -> dict[str, Expected]:
        """The outputs in order, and then, under their own names, the inputs that the op updates."""

    def expected_backward(self, arrays: Arrays, outputs: Arrays, grads: Arrays) -> dict[str, Expected]:
        """The inputs' gradients, given the outputs that the kernel gave and their gradients."""


class Suite(NamedTuple):
    """An op's cases. A built-in op lists its suites by name in the SUITES of its cases.py."""

    kernel_op: str  # This is the op of the kernels that serve it, or the family of its steps.
    function: str | Callable[..., Any]  # A string is "module:name", so that listing the cases needs no Paddle.
    cases: Sequence[AnyCase]
    in_report: tuple[str, ...]  # These are the names of a few cases, with several sizes and with frozen inputs.
    timed: AnyCase  # `report --bench` times this one.
    full: AnyCase  # This is a small float32 call in which every input that can train does, for planting faults.


def incoming_gradients(outputs: Mapping[str, Expected]) -> dict[str, Array]:
    return {
        name: round_values(np.asarray(np.random.default_rng(seed).standard_normal(output.value.shape)), output.dtype)
        for seed, (name, output) in enumerate(outputs.items(), 1)
        if "float" in output.dtype
    }


def measure_error(name: str, actual: Array, expected: Expected) -> float:
    """The largest error, relative to each value's scale. It raises if any is beyond the project's tolerance."""
    value, scale, dtype = expected[:3]
    if actual.shape != value.shape:
        raise MismatchError(f"{name} has shape {list(actual.shape)}, not {list(value.shape)}")
    allowance = tolerance(dtype, expected.rounded_to)
    allowed = np.where(scale == 0, 0, allowance.relative * scale + allowance.floor)
    with np.errstate(invalid="ignore", divide="ignore"):
        overflowed = (
            (np.abs(value) + allowed > LARGEST.get(dtype, np.inf))
            & (scale > 0)
            & (actual == np.copysign(np.inf, value))
        )
        errors = np.where(overflowed, 0, np.abs(actual - value))
        wrong = ~(errors <= allowed)  # This is true for a NaN.
        if wrong.any():
            raise MismatchError(_describe(name, actual, value, allowed, wrong))
        relative = np.where(errors > allowance.floor, (errors - allowance.floor) / scale, 0)
    if expected.unrounded is not None:
        _check_rounding(name, actual, round_values(value, dtype), round_values(expected.unrounded, dtype))
    return float(relative.max(initial=0))


def _describe(name: str, actual: Array, value: Array, allowed: Array, wrong: Array) -> str:
    if nans := int(np.isnan(actual).sum()):
        return f"{name} is NaN in {nans} of {actual.size} places"
    if not actual.any():
        return f"{name} is all zeros"
    first = tuple(map(int, np.argwhere(wrong)[0]))
    return (
        f"{name} is wrong in {wrong.sum()} of {wrong.size} places: {actual[first]:.9g} at {list(first)}, "
        f"where {value[first]:.9g} is right to within {allowed[first]:.1g}"
    )


def _check_rounding(name: str, actual: Array, rounded: Array, unrounded: Array) -> None:
    """A tolerance cannot tell these two apart, since it allows for a rounding that falls the other way."""
    nearer_unrounded = int((np.abs(actual - unrounded) < np.abs(actual - rounded)).sum())
    nearer_rounded = int((np.abs(actual - rounded) < np.abs(actual - unrounded)).sum())
    if nearer_unrounded > nearer_rounded + 8:
        raise MismatchError(f"{name} ignores round_to: {nearer_unrounded} values are those of a call without it")
