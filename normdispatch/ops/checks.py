"""Argument checks that several ops share."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence

import numpy as np

from normdispatch.dispatch.contract import TensorSpec
from normdispatch.dtypes import FLOATS, LARGEST


def check_floats(inputs: Mapping[str, TensorSpec]) -> None:
    for name, spec in inputs.items():
        if spec.dtype not in FLOATS:
            raise TypeError(f"{name} must have one of the dtypes {', '.join(FLOATS)}, not {spec.dtype}")


def finite_number(value: object, name: str, lowest: float = -math.inf, dtype: str = "float64") -> float:
    """`dtype` is that of the arithmetic, in which kernels take their options."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    try:
        number = float(value)
    except OverflowError:
        number = math.inf
    if not math.isfinite(number) or number < lowest:
        bound = "" if lowest == -math.inf else f" and at least {lowest:g}"
        raise ValueError(f"{name} must be finite{bound}, not {number}")
    if abs(number) > LARGEST[dtype]:
        raise ValueError(f"{name} must be within {dtype}'s range, not {number}")
    return number


def integer(value: object, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    return int(value)


def flag(value: object, name: str) -> bool:
    if not isinstance(value, (bool, np.bool_, numbers.Integral)) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def check_mask_dtype(name: str, dtype: str) -> None:
    if dtype not in (*FLOATS, "bool") and "int" not in dtype:
        raise TypeError(f"{name} must have a bool, integer or float dtype, not {dtype}")


def broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    """The ranks must be equal, since lining up axes from the right would be a guess."""
    return len(shape) == len(target) and all(a in (1, b) or -1 in (a, b) for a, b in zip(shape, target, strict=True))


def same_shape(first: Sequence[int], second: Sequence[int]) -> bool:
    """While a graph is traced, -1 stands for a dimension that is not known yet."""
    # to_static may rewrite this function, and its `zip` takes no keywords.
    return len(first) == len(second) and all(it in (-1, second[i]) or second[i] == -1 for i, it in enumerate(first))
