"""Describe an RMSNorm class, from a library's table or from a user, and build a `forward` from the description."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import paddle
from paddle import Tensor

from normdispatch._paddle.tracing import not_rewritten
from normdispatch.models.rebinding import Forward
from normdispatch.models.rounding import HALF_DTYPES, Casts, Rounding, first_to_input, first_to_weight, once_to_input
from normdispatch.nn.class_swap import LayerClass
from normdispatch.ops.rms_norm.op import rms_norm

Normalise = Callable[[paddle.nn.Layer, Tensor], Tensor]


class Branch(NamedTuple):
    """The stock `forward` switches to this rounding while `is_taken(layer)` is true."""

    is_taken: Callable[[paddle.nn.Layer], bool]
    rounding: Rounding


def single_input(normalise: Normalise, base: LayerClass) -> Forward:
    """Build a `forward` that takes one tensor and returns its norm."""

    def forward(self: paddle.nn.Layer, x: Tensor) -> Tensor:
        return normalise(self, x)

    # Callers may pass the input by keyword, and classes differ in what they call it.
    names = tuple(inspect.signature(base.forward).parameters)
    forward.__code__ = forward.__code__.replace(co_varnames=names)
    forward.__annotations__ = {}
    return forward


@dataclass(frozen=True)
class RMSNormSpec:
    """A spec says what a class computes. `epsilon`, `weight` and `bias` name attributes that each call reads."""

    rounding: Rounding
    epsilon: str | float = "variance_epsilon"
    weight: str | None = "weight"
    bias: str | None = None
    weight_offset: float = 0.0
    rounds_offset: bool = False  # If true, the offset is added in the weight's dtype and not in float32.
    begin_norm_axis: int = -1
    branch: Branch | None = None
    adapter: Callable[[Normalise, LayerClass], Forward] = single_input  # This gives `forward` the class's signature.

    description = "nd.rms_norm"

    def build_forward(self, base: LayerClass) -> Forward:
        normalise = self._with_float32_shortcut() if self._is_plain_in_float32() else self._normalise
        # It branches on dtypes only, so it can be traced as it is, without to_static rewriting its source.
        return not_rewritten(self.adapter(normalise, base))

    def _normalise(self, layer: paddle.nn.Layer, x: Tensor) -> Tensor:
        if not isinstance(x, (Tensor, paddle.pir.Value)):
            raise TypeError(f"{type(layer).__name__} takes a tensor, got {type(x).__name__}")
        weight = _parameter(layer, self.weight, x)
        branch = self.branch
        rounding = branch.rounding if branch is not None and branch.is_taken(layer) else self.rounding
        casts = rounding(x.dtype, x.dtype if weight is None else weight.dtype)
        offset = self.weight_offset
        if self.rounds_offset and weight is not None and weight.dtype in HALF_DTYPES:
            weight, offset = weight + offset, 0.0
        return rms_norm(
            x if casts.input_dtype is None else x.astype(casts.input_dtype),
            weight,
            getattr(layer, self.epsilon) if isinstance(self.epsilon, str) else self.epsilon,
            bias=_parameter(layer, self.bias, x),
            begin_norm_axis=self.begin_norm_axis,
            weight_offset=offset,
            round_to=casts.round_to,
            out_dtype=casts.out_dtype,
        )

    def _is_plain_in_float32(self) -> bool:
        """Return whether a float32 call needs nothing but the weight, epsilon and offset."""
        roundings = [self.rounding] if self.branch is None else [self.rounding, self.branch.rounding]
        return (
            isinstance(self.epsilon, str)
            and self.bias is None
            and self.begin_norm_axis == -1
            and all(rounding(paddle.float32, paddle.float32) == Casts(paddle.float32) for rounding in roundings)
        )

    def _with_float32_shortcut(self) -> Normalise:
        weight_name, epsilon_name, offset = self.weight, str(self.epsilon), self.weight_offset
        in_general = self._normalise

        # This runs on every call, so it avoids Layer.__getattr__, comparing dtypes and reading the config. Each of
        # those costs ten times as much as element_size().
        def normalise(layer: paddle.nn.Layer, x: Tensor) -> Tensor:
            if type(x) is Tensor and x.element_size() == 4:
                weight = layer._parameters.get(weight_name)
                if weight is not None and weight.element_size() == 4:
                    return rms_norm(x, weight, getattr(layer, epsilon_name), weight_offset=offset)
            return in_general(layer, x)

        return normalise


def _parameter(layer: paddle.nn.Layer, name: str | None, x: Tensor) -> Tensor | None:
    if name is None:
        return None
    # Layer.__getattr__ is slow, but only it hands a traced call the traced parameter.
    parameter = layer._parameters.get(name) if type(x) is Tensor else None
    return getattr(layer, name) if parameter is None else parameter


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

    REGISTERED[cls] = RMSNormSpec(_ROUNDINGS[rounding], epsilon, weight, bias, float(weight_offset))
    return cls


def takes_one_input(cls: LayerClass) -> bool:
    """Return whether `cls.forward` is `forward(self, x)`, whatever the names."""
    parameters = inspect.signature(cls.forward).parameters.values()
    return len(parameters) == 2 and all(it.kind in (it.POSITIONAL_ONLY, it.POSITIONAL_OR_KEYWORD) for it in parameters)


def _check_finite(argument: str, value: object, expected: str) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise TypeError(f"{argument} must be {expected}, got {type(value).__name__}")
    if not math.isfinite(value):
        raise ValueError(f"{argument} must be finite, got {value}")
