"""Let a user describe a norm class, and write the line that would do so."""

import inspect
import math
from typing import Literal

import paddle

from normdispatch.models.layer_norm import LayerNormSpec
from normdispatch.models.rms_norm import RMSNormSpec, single_input, takes_one_input
from normdispatch.models.rounding import Rounding, first_to_input, first_to_weight, once_to_input
from normdispatch.nn.class_swap import LayerClass

REGISTERED: dict[LayerClass, RMSNormSpec] = {}
_ROUNDINGS: dict[str, Rounding] = {"once": once_to_input, "input": first_to_input, "weight": first_to_weight}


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
    return _register(cls, RMSNormSpec, epsilon, weight, bias, rounding, weight_offset)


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
    return _register(cls, LayerNormSpec, epsilon, weight, bias, rounding, weight_offset)


def registering_line(cls: LayerClass, spec: RMSNormSpec) -> str | None:
    """Return the call that registers `cls` with the formula of `spec`, if one can."""
    if not takes_one_input(cls) or spec.adapter is not single_input or spec.begin_norm_axis != -1:
        return None
    # A table's other roundings are all variants of rounding to the weight's dtype.
    rounding = next((name for name, it in _ROUNDINGS.items() if it is spec.rounding), "weight")
    given = {"epsilon": spec.epsilon, "weight": spec.weight, "bias": spec.bias, "rounding": rounding}
    arguments = [f"{name}={it!r}".replace("'", '"') for name, it in given.items()]
    if spec.weight_offset:
        arguments.append(f"weight_offset={spec.weight_offset}")
    return f"nd.register_{'layer' if spec.is_centred else 'rms'}_norm({cls.__name__}, {', '.join(arguments)})"


def _register(
    cls: LayerClass,
    kind: type[RMSNormSpec],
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
    if not isinstance(rounding, str) or rounding not in _ROUNDINGS:
        raise ValueError(f"rounding must be one of {', '.join(map(repr, _ROUNDINGS))}, got {rounding!r}")
    _check_finite("weight_offset", weight_offset, "a number")
    if weight is None and weight_offset:
        raise ValueError("weight_offset needs a weight")

    REGISTERED[cls] = kind(_ROUNDINGS[rounding], epsilon, weight, bias, float(weight_offset))
    return cls


def _check_finite(argument: str, value: object, expected: str) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise TypeError(f"{argument} must be {expected}, got {type(value).__name__}")
    if not math.isfinite(value):
        raise ValueError(f"{argument} must be finite, got {value}")
