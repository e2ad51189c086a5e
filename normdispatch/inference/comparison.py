"""Judge a predictor's outputs by those of the plain one."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from normdispatch.inference.inputs import Inputs, nudged
from normdispatch.verify.tolerances import tolerance

Outputs = Sequence[NDArray[Any]]

# Inputs are nudged by this share of the tolerance, so the change that it makes is allowed eight times over.
_NUDGE, _NUDGED_RUNS = 1 / 8, 4
# A model in reduced precision rounds in every layer, so only its mean error tells, against so many times the tolerance.
_LAYERS_OF_ROUNDING = 4
# So many of a model's indices may flip on a tie that no nudge can show, as when all its inputs are integers.
_SHARE_OF_TIES = 0.02


class Reference:
    """The plain predictor's outputs for some inputs. `run` runs that predictor on each of several."""

    def __init__(
        self,
        inputs: Inputs,
        outputs: Outputs,
        run: Callable[[list[Inputs]], list[Outputs]],
        narrow_dtypes: Collection[str],
    ) -> None:
        self.inputs, self._outputs, self._run, self._narrow_dtypes = inputs, outputs, run, narrow_dtypes
        # oneDNN and the passes may compute a float64 model's constants in float32.
        self._tolerance = tolerance("float32", *narrow_dtypes, "bfloat16" if "int8" in narrow_dtypes else None).guard
        self._nudged: list[Outputs] | None = None

    @property
    def is_conclusive(self) -> bool:
        """Whether a predictor that has passed could have failed."""
        has_steady_shapes = all(
            a.shape == b.shape for it in self._nudged or () for a, b in zip(it, self._outputs, strict=True)
        )
        return has_steady_shapes and any(np.isfinite(_numbers(it)).any() for it in self._outputs)

    def difference(self, outputs: Outputs) -> str | None:
        """Say how the outputs are wrong. Where they differ, more runs show how far rounding and ties can move them."""
        if len(outputs) != len(self._outputs):
            return f"gives {len(outputs)} outputs, not {len(self._outputs)}"
        difference = next(filter(None, (self._difference(*it) for it in enumerate(outputs))), None)
        if difference is None or self._nudged is not None:
            return difference
        self._nudged = self._run([nudged(self.inputs, _NUDGE * self._tolerance, it) for it in range(_NUDGED_RUNS)])
        return self.difference(outputs)

    def _difference(self, index: int, output: NDArray[Any]) -> str | None:
        expected, others = self._outputs[index], [it[index] for it in self._nudged or ()]
        if any(it.shape != expected.shape for it in others):  # A threshold decides how many boxes there are.
            return None
        if output.shape != expected.shape:
            return f"gives output {index} the shape {list(output.shape)}, not {list(expected.shape)}"
        is_float = expected.dtype.kind in "fc" or expected.dtype == np.uint16
        actual, expected = _numbers(output), _numbers(expected)
        with np.errstate(all="ignore"):
            change = np.max([np.abs(_numbers(it) - expected) for it in others] or [np.zeros(expected.shape)], axis=0)
            wrong = (self._wrong_floats if is_float else self._wrong_integers)(actual, expected, change / _NUDGE)
        if not wrong.any():
            return None
        first = int(wrong.argmax())
        example = f"such as {actual[first]:.6g} where {expected[first]:.6g} is right"
        return f"gives wrong values for output {index}: {wrong.sum():,} of {wrong.size:,}, {example}"

    def _wrong_floats(self, actual: NDArray[Any], expected: NDArray[Any], change: NDArray[Any]) -> NDArray[Any]:
        is_known = np.isfinite(expected) & np.isfinite(change)
        if (lost := is_known & ~np.isfinite(actual)).any() or not is_known.any() or "int8" in self._narrow_dtypes:
            return np.asarray(lost)
        error, size, change = (np.where(is_known, np.abs(it), 0) for it in (actual - expected, expected, change))
        # A mask's huge values do not move the median, and one value's change may be small by chance.
        allowed = self._tolerance * (size + _typical(size)) + change + _typical(change)
        wrong = error > allowed + tolerance("float32").floor
        is_rounding = self._narrow_dtypes and error.sum() <= _LAYERS_OF_ROUNDING * allowed[is_known].sum() / 2
        return np.asarray(wrong & (not is_rounding))

    def _wrong_integers(self, actual: NDArray[Any], expected: NDArray[Any], change: NDArray[Any]) -> NDArray[Any]:
        wrong = (actual != expected) & (change == 0)
        can_nudge = any(it.values.dtype.kind == "f" for it in self.inputs.values())
        # The nudged runs have shown only some of the places that can flip, or that are drawn at random.
        excused = np.count_nonzero(change) + (0 if can_nudge else _SHARE_OF_TIES * wrong.size)
        return np.asarray(wrong & (not self._narrow_dtypes and wrong.sum() > excused))


def _numbers(array: NDArray[Any]) -> NDArray[Any]:
    if array.dtype == np.uint16:
        array = (array.astype(np.uint32) << 16).view(np.float32)
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64).ravel()


def _typical(sizes: NDArray[Any]) -> float:
    return float(np.median(sizes[sizes > 0])) if sizes.any() else 0.0
