"""Describe an RMSNorm class, from a library's table or from a user, and build a `forward` from the description."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import paddle
from paddle import Tensor

from normdispatch._paddle.tracing import not_rewritten
from normdispatch.models.rebinding import Forward
from normdispatch.models.rounding import HALF_DTYPES, Casts, Rounding
from normdispatch.nn.class_swap import LayerClass
from normdispatch.ops.rms_norm.op import rms_norm

# It takes the layer, the input, and any keywords of the op that the spec is not to decide.
Normalise = Callable[..., Tensor]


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
    is_centred = False
    op: ClassVar[Callable[..., Tensor]] = rms_norm

    def rounding_of(self, layer: paddle.nn.Layer) -> Rounding:
        branch = self.branch
        return branch.rounding if branch is not None and branch.is_taken(layer) else self.rounding

    def build_forward(self, base: LayerClass) -> Forward:
        normalise = self._with_float32_shortcut() if self._is_plain_in_float32() else self._normalise
        # It branches on dtypes only, so it can be traced as it is, without to_static rewriting its source.
        return not_rewritten(self.adapter(normalise, base))

    def _normalise(self, layer: paddle.nn.Layer, x: Tensor, **overrides: Any) -> Tensor:
        if not isinstance(x, (Tensor, paddle.pir.Value)):
            raise TypeError(f"{type(layer).__name__} takes a tensor, got {type(x).__name__}")
        weight = _parameter(layer, self.weight, x)
        casts = self.rounding_of(layer)(x.dtype, x.dtype if weight is None else weight.dtype)
        offset = self.weight_offset
        if self.rounds_offset and weight is not None and weight.dtype in HALF_DTYPES:
            weight, offset = weight + offset, 0.0
        options = {
            "bias": _parameter(layer, self.bias, x),
            "begin_norm_axis": self.begin_norm_axis,
            "weight_offset": offset,
            "round_to": casts.round_to,
            "out_dtype": casts.out_dtype,
        }
        return type(self).op(
            x if casts.input_dtype is None else x.astype(casts.input_dtype),
            weight,
            getattr(layer, self.epsilon) if isinstance(self.epsilon, str) else self.epsilon,
            **options | overrides,
        )

    def _is_plain_in_float32(self) -> bool:
        """Return whether a float32 call, outside the branch, needs nothing but the weight, epsilon and offset."""
        return (
            isinstance(self.epsilon, str)
            and self.bias is None
            and self.begin_norm_axis == -1
            and _keeps_float32(self.rounding)
        )

    def _with_float32_shortcut(self) -> Normalise:
        weight_name, epsilon_name, offset = self.weight, str(self.epsilon), self.weight_offset
        op, in_general = type(self).op, self._normalise
        # The branch is asked about only if it makes a difference in float32, as T5's does.
        rounds = self.branch.is_taken if self.branch and not _keeps_float32(self.branch.rounding) else None

        # This runs on every call, so it avoids Layer.__getattr__, comparing dtypes and reading the config. Each of
        # those costs ten times as much as element_size().
        def normalise(layer: paddle.nn.Layer, x: Tensor, **overrides: Any) -> Tensor:
            if type(x) is Tensor and x.element_size() == 4 and not overrides and not (rounds and rounds(layer)):
                weight = layer._parameters.get(weight_name)
                if weight is not None and weight.element_size() == 4:
                    return op(x, weight, getattr(layer, epsilon_name), weight_offset=offset)
            return in_general(layer, x, **overrides)

        return normalise


def _keeps_float32(rounding: Rounding) -> bool:
    return rounding(paddle.float32, paddle.float32) == Casts(paddle.float32)


def _parameter(layer: paddle.nn.Layer, name: str | None, x: Tensor) -> Tensor | None:
    if name is None:
        return None
    # Layer.__getattr__ is slow, but only it hands a traced call the traced parameter.
    parameter = layer._parameters.get(name) if type(x) is Tensor else None
    return getattr(layer, name) if parameter is None else parameter


def takes_one_input(cls: LayerClass) -> bool:
    """Return whether `cls.forward` is `forward(self, x)`, whatever the names."""
    parameters = inspect.signature(cls.forward).parameters.values()
    return len(parameters) == 2 and all(it.kind in (it.POSITIONAL_ONLY, it.POSITIONAL_OR_KEYWORD) for it in parameters)
