"""Describe a class of RMSNorm or LayerNorm, and make from that the substitution for its `forward`."""

import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from normdispatch._paddle.amp import auto_cast_dtype
from normdispatch._paddle.devices import HAS_ACCELERATOR, is_grad_enabled
from normdispatch._paddle.tensors import tensor_dtype
from normdispatch.dtypes import FLOATS, dtype_name
from normdispatch.models.norms import stand_in
from normdispatch.models.norms.rounding import HALF_DTYPES, Casts, Rounding
from normdispatch.models.replacement import FORWARD, FROM_TABLE, Forward, Replacement
from normdispatch.models.substitution import Sample, Substitution, tensors_of
from normdispatch.nn.class_swap import LayerClass, Recipe
from normdispatch.nn.reach import reach
from normdispatch.ops.layer_norm.op import layer_norm
from normdispatch.ops.rms_norm.op import rms_norm
from normdispatch.verify.tolerances import tolerance

# A variance that is divided by one less than 16,384 channels is further off than this.
_ALLOWED = 8 * tolerance("float32").relative
_SWAP_CHANNELS = [0, 2, 1]


class Branch(NamedTuple):
    """The stock `forward` switches to this rounding while `is_taken(layer)` is true."""

    is_taken: Callable[[paddle.nn.Layer], bool]
    rounding: Rounding


def _one_input(stock: Forward, x: Tensor) -> tuple[Tensor, dict[str, Any]]:
    return x, {}


@dataclass(frozen=True)
class Formula:
    """What a class computes. `epsilon`, `weight` and `bias` name attributes that each call reads."""

    rounding: Rounding
    epsilon: str | float = "variance_epsilon"
    weight: str | None = "weight"
    bias: str | None = None
    weight_offset: float = 0.0
    is_centred: bool = False  # If so, it is a LayerNorm. That rounds once, so `rounding` sets only the result's dtype.
    rounds_offset: bool = False  # If so, the offset is added in the weight's dtype and not in float32.
    begin_norm_axis: int = -1
    has_channels_first: bool = False
    branch: Branch | None = None
    # It takes the stock `forward` and its arguments after the layer, and gives the input and keywords for the op.
    inputs: Callable[..., tuple[Tensor, dict[str, Any]]] = _one_input
    is_found: bool = False  # If so, nobody has described the class, and only what a trial has shown is relied on.

    def replacement(self, recipe: Recipe = FROM_TABLE, distrust: Callable[[Forward], str] | None = None) -> Replacement:
        """`distrust` is for a row of a table, and says why the stock code may not be the row's."""
        substitution = Substitution(
            FORWARD,
            self._with_float32_shortcut() if self._is_plain_in_float32() else self._normalise,
            functools.partial(self._samples, distrust),
            takes_stock=True,
            is_known=lambda stock: distrust is not None and not distrust(stock),
            distrust=distrust or (lambda stock: "nobody has described its class" * self.is_found),
            variant=self._variant(),
        )
        return Replacement("nd.layer_norm" if self.is_centred else "nd.rms_norm", (substitution,), recipe)

    def _variant(self) -> Callable[..., Any] | None:
        """Without a weight, the input may have any width, and the code may be a norm of only one."""
        if rounds := self._rounds_float32():
            return lambda layer, *_, **__: rounds(layer)
        return None if self.weight else lambda layer, x, *_, **__: tuple(getattr(x, "shape", ()))[-1:]

    def casts(self, layer: paddle.nn.Layer, x: paddle.dtype, weight: paddle.dtype) -> Casts:
        return (self.branch.rounding if self.branch and self.branch.is_taken(layer) else self.rounding)(x, weight)

    def _normalise(self, stock: Forward, layer: paddle.nn.Layer, /, *arguments: Any, **keywords: Any) -> Any:
        x, overrides = self.inputs(stock, *arguments, **keywords)
        if not isinstance(x, Tensor | paddle.pir.Value):
            raise TypeError(f"{type(layer).__name__} takes a tensor, got {type(x).__name__}")
        if self.is_found and HAS_ACCELERATOR and auto_cast_dtype("", x):  # No trial shows what AMP makes of its ops.
            return NotImplemented
        weight = _parameter(layer, self.weight, x)
        casts, offset = self.casts(layer, x.dtype, x.dtype if weight is None else weight.dtype), self.weight_offset
        if self.rounds_offset and weight is not None and weight.dtype in HALF_DTYPES:
            weight, offset = weight + offset, 0.0
        if casts.input_dtype is not None:
            x = x.astype(casts.input_dtype)
        elif type(x) is Tensor and is_grad_enabled() and (self.is_centred or x.dtype in HALF_DTYPES or _casts(stock)):
            x = x.clone()  # The stock backward reads a cast or centred copy, so the caller may change x in place.
        options = {
            "epsilon": getattr(layer, self.epsilon) if isinstance(self.epsilon, str) else self.epsilon,
            "bias": _parameter(layer, self.bias, x),
            "begin_norm_axis": self.begin_norm_axis,
            "weight_offset": offset,
            "out_dtype": casts.out_dtype,
            **({} if self.is_centred else {"round_to": casts.round_to}),
            **overrides,
        }
        op = layer_norm if self.is_centred else rms_norm
        if self.has_channels_first:
            return op(x.transpose(_SWAP_CHANNELS), weight, **options).transpose(_SWAP_CHANNELS)
        return op(x, weight, **options)

    def _is_plain_in_float32(self) -> bool:
        """Return whether a float32 call, outside the branch, needs nothing but the weight, epsilon and offset."""
        is_usual = (self.bias, self.inputs, self.begin_norm_axis, self.is_centred) == (None, _one_input, -1, False)
        return is_usual and isinstance(self.epsilon, str) and _keeps_float32(self.rounding)

    def _rounds_float32(self) -> Callable[[paddle.nn.Layer], bool] | None:
        """Return the test of a branch that makes a difference in float32, as T5's does."""
        return self.branch.is_taken if self.branch and not _keeps_float32(self.branch.rounding) else None

    def _with_float32_shortcut(self) -> Forward:
        weight_name, epsilon_name, offset, in_general = (
            self.weight,
            str(self.epsilon),
            self.weight_offset,
            self._normalise,
        )
        rounds = self._rounds_float32()

        # This runs on every call, so it avoids Layer.__getattr__, comparing dtypes and reading the config. Each of
        # those costs ten times as much as element_size().
        def normalise(stock: Forward, layer: paddle.nn.Layer, x: Tensor) -> Any:
            if type(x) is Tensor and x.element_size() == 4 and not (rounds and rounds(layer)):
                weight = layer._parameters.get(weight_name)
                if weight is not None and weight.element_size() == 4 and not (is_grad_enabled() and _casts(stock)):
                    return rms_norm(x, weight, getattr(layer, epsilon_name), weight_offset=offset)
            return in_general(stock, layer, x)

        return normalise

    def _samples(
        self, distrust: Any, stock: Forward, layer: paddle.nn.Layer, /, *arguments: Any, **keywords: Any
    ) -> Iterator[Sample]:
        if distrust is None or distrust(stock):
            stand_in.require_no_effects(stock, layer, follows_imports=distrust is None)
        if self.is_found:
            stand_in.require_plain_arithmetic(stock, layer)
        x, overrides = self.inputs(stock, *arguments, **keywords)
        if not isinstance(x, Tensor | paddle.pir.Value) or not x.ndim:
            return
        first = overrides.get("begin_norm_axis", self.begin_norm_axis) % x.ndim
        axes = [1] if self.has_channels_first else list(range(first, x.ndim))
        rounded_to = self.casts(layer, paddle.float32, paddle.float32).round_to
        allowed = tolerance(dtype_name(rounded_to)).guard if rounded_to else _ALLOWED

        def sample(dtype: str | None, **options: Any) -> Sample:
            """Without a dtype, each tensor keeps its own."""
            rows = functools.partial(stand_in.rows, layer, x.shape, axes, dtype or tensor_dtype(x))
            small = [
                rows(i) if not i or isinstance(it, Tensor | paddle.pir.Value) else it for i, it in enumerate(arguments)
            ]
            return Sample((stand_in.of(layer, dtype), *small), keywords, **options)

        yield sample("float32", has_gradient=False, allowed=allowed)
        yield sample("float32", must_run=False, allowed=max(allowed, tolerance("float32").guard))
        dtypes = {tensor_dtype(it) for it in (x, *tensors_of(layer).values())}
        if {"float32"} != dtypes <= set(FLOATS):
            allowed = max(allowed, tolerance("float32").guard)
            yield sample(None, must_run=self.is_found and len(dtypes) > 1, has_gradient=False, allowed=allowed)


@functools.cache
def _casts(stock: Forward) -> bool:
    """Unlike `astype`, `cast` copies a tensor that has the dtype already."""
    return "cast" in reach(stock).names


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
