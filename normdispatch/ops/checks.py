"""Argument checks that several ops share."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence

from normdispatch.dispatch.contract import TensorSpec
from normdispatch.dispatch.dtypes import FLOATS


def check_floats(inputs: Mapping[str, TensorSpec]) -> None:
    for name, spec in inputs.items():
        if spec.dtype not in FLOATS:
            raise TypeError(f"{name} must have one of the dtypes {', '.join(FLOATS)}, not {spec.dtype}")


def finite_number(value: object, name: str, lowest: float = -math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not math.isfinite(value) or value < lowest:
        bound = "" if lowest == -math.inf else f" and at least {lowest:g}"
        raise ValueError(f"{name} must be finite{bound}, not {value}")
    return float(value)


def same_shape(first: Sequence[int], second: Sequence[int]) -> bool:
    """While a graph is traced, -1 stands for a dimension that is not known yet."""
    return len(first) == len(second) and all(a == b or -1 in (a, b) for a, b in zip(first, second, strict=True))
