"""Let a user describe a norm class."""

import functools
import inspect
import math
from collections.abc import Mapping
from typing import Any, Literal

import paddle

from normdispatch.models.norms.formula import Formula, takes_one_input
from normdispatch.models.norms.rounding import Rounding, first_to_input, first_to_weight, once_to_input
from normdispatch.models.replacement import Replacement
from normdispatch.nn.class_swap import LayerClass

RMS_NORM, LAYER_NORM = "rms_norm", "layer_norm"  # These are kinds of recipe.
ROUNDINGS: dict[str, Rounding] = {"once": once_to_input, "input": first_to_input, "weight": first_to_weight}
REGISTERED: dict[LayerClass, Replacement] = {}


@functools.cache
def described(kind: str, rounding: str, **options: Any) -> Replacement:
    """The options are those of `register_rms_norm`, and `is_found` for a class that a trial has described."""
    formula = Formula(ROUNDINGS[rounding], is_centred=kind == LAYER_NORM, **options)
    return formula.replacement((kind, {"rounding": rounding, **options}))


def register_rms_norm(
    cls: LayerClass,
    *,
    epsilon: str | float = "variance_epsilon",
    weight: str | None = "weight",
    bias: str | None = None,
    rounding: Literal["once", "input", "weight"] = "once",
    weight_offset: float = 0.0,
) -> LayerClass:
    """Tell later calls of `patch` that `cls.forward(x)` is an RMSNorm over the last axis. Returns `cls`.

    Args:
        cls: A `paddle.nn.Layer` subclass. Its own subclasses are covered too.
        epsilon: The attribute that holds epsilon, or the number itself.
        weight: The attribute that holds the weight, or None.
        bias: The attribute that holds a bias, added last, or None.
        rounding: With `n` the normalised input in float32, "once" is `(n * weight).astype(x.dtype)`, "input" is
            `n.astype(x.dtype) * weight` and "weight" is `n.astype(weight.dtype) * weight`.
        weight_offset: Added to the weight in float32; 1.0 for a layer that scales by `1 + weight`.
    """
    return _register(cls, RMS_NORM, epsilon, weight, bias, rounding, weight_offset)


def register_layer_norm(
    cls: LayerClass,
    *,
    epsilon: str | float = "variance_epsilon",
    weight: str | None = "weight",
    bias: str | None = "bias",
    rounding: Literal["once", "input", "weight"] = "once",
    weight_offset: float = 0.0,
) -> LayerClass:
    """Tell later calls of `patch` that `cls.forward(x)` is a LayerNorm over the last axis. Returns `cls`.

    The arguments are those of `register_rms_norm`. The op rounds once, so `rounding` sets only the result's dtype.
    """
    return _register(cls, LAYER_NORM, epsilon, weight, bias, rounding, weight_offset)


def registering_line(cls: LayerClass, kind: str, options: Mapping[str, Any]) -> str:
    arguments = ", ".join(f"{name}={it!r}" for name, it in options.items() if it or name != "weight_offset")
    return f"nd.register_{kind}({cls.__name__}, {arguments})".replace("'", '"')


def _register(
    cls: LayerClass,
    kind: str,
    epsilon: str | float,
    weight: str | None,
    bias: str | None,
    rounding: str,
    weight_offset: float,
) -> LayerClass:
    if not (isinstance(cls, type) and issubclass(cls, paddle.nn.Layer)):
        given = f"the class {cls.__name__}" if isinstance(cls, type) else f"an instance of {type(cls).__name__}"
        raise TypeError(f"cls must be a subclass of paddle.nn.Layer, got {given}")
    if not takes_one_input(cls):
        raise ValueError(f"{cls.__name__}.forward must take exactly one input, not {inspect.signature(cls.forward)}")
    if not isinstance(epsilon, str):
        _check_finite("epsilon", epsilon, "an attribute name or a number")
        if epsilon < 0:
            raise ValueError(f"epsilon must not be negative, got {epsilon}")
    for argument, name in (("weight", weight), ("bias", bias)):
        if not (name is None or isinstance(name, str)):
            raise TypeError(f"{argument} must be an attribute name or None, got {type(name).__name__}")
    if not isinstance(rounding, str) or rounding not in ROUNDINGS:
        raise ValueError(f"rounding must be one of {', '.join(map(repr, ROUNDINGS))}, got {rounding!r}")
    _check_finite("weight_offset", weight_offset, "a number")
    if weight is None and weight_offset:
        raise ValueError("weight_offset needs a weight")

    REGISTERED[cls] = described(
        kind, rounding, epsilon=epsilon, weight=weight, bias=bias, weight_offset=float(weight_offset)
    )
    return cls


def _check_finite(argument: str, value: object, expected: str) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise TypeError(f"{argument} must be {expected}, got {type(value).__name__}")
    if not math.isfinite(value):
        raise ValueError(f"{argument} must be finite, got {value}")
