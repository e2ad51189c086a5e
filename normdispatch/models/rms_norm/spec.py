"""The description of an RMSNorm class, and the `forward` that is built from it."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from normdispatch.dispatch.tracing import not_rewritten
from normdispatch.models.rms_norm.rounding import HALF_DTYPES, Casts, Rounding
from normdispatch.nn.class_swap import LayerClass
from normdispatch.ops.rms_norm.functional import rms_norm

Normalise = Callable[[paddle.nn.Layer, Tensor], Tensor]
Adapter = Callable[[Normalise, LayerClass], Callable[..., Any]]


class Branch(NamedTuple):
    """Another rounding, which the stock `forward` switches to while `is_taken(layer)`."""

    is_taken: Callable[[paddle.nn.Layer], bool]
    rounding: Rounding


def single_input(normalise: Normalise, base: LayerClass) -> Callable[..., Any]:
    """The adapter for a `forward` that takes one tensor and returns its norm."""

    def forward(self: paddle.nn.Layer, x: Tensor) -> Tensor:
        return normalise(self, x)

    # Callers may pass the input by keyword, and classes differ in what they call it.
    names = tuple(inspect.signature(base.forward).parameters)
    forward.__code__ = forward.__code__.replace(co_varnames=names)
    forward.__annotations__ = {}
    return forward


@dataclass(frozen=True)
class RMSNormSpec:
    """What a class computes. `epsilon`, `weight` and `bias` name attributes, which are read at every call."""

    rounding: Rounding
    epsilon: str | float = "variance_epsilon"
    weight: str | None = "weight"
    bias: str | None = None
    weight_offset: float = 0.0
    rounds_offset: bool = False  # the offset is added in the weight's dtype, not in float32
    begin_norm_axis: int = -1
    branch: Branch | None = None
    adapter: Adapter = single_input

    @property
    def description(self) -> str:
        return "nd.rms_norm"

    def build_forward(self, base: LayerClass) -> Callable[..., Any]:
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
        """Whether a float32 call needs nothing but the weight, epsilon and offset."""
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

        # Hot path. Layer.__getattr__, a dtype comparison and a config look-up each cost ten times an element_size().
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
