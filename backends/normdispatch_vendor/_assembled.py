"""`vendor.composed`: RMSNorm with any option, from a fused normalisation and a few of Paddle's elementwise ops.

No vendor's kernel rounds before the weight, as Llama does in half precision. Given a weight of ones it need not.
A frozen weight can be made to look trainable, which keeps clear of the gradient kernels that fail on one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

import normdispatch as nd

from ._entry import FLOAT32, FLOAT64, NARROW, Entry
from ._layout import trainable_alias
from ._system import System, constant, view

DTYPES = NARROW
FEATURES = ("bias", "residual", "no_weight", "mixed_dtypes", "weight_offset", "round_to", "out_dtype")


class _Core(NamedTuple):
    """The fused call that does the normalisation, between the elementwise ops."""

    entry: Entry
    norm: Callable[..., Any]
    dtype: str
    applies_weight: bool
    aliases_weight: bool = False  # It gets a trainable alias of a frozen weight, whose gradient is dropped.


class Assembler:
    def __init__(self, norms: Sequence[tuple[Entry, Callable[..., Any]]], system: System) -> None:
        self._norms, self._system = norms, system
        self.has_gradient = any(entry.has_gradient for entry, _ in norms)

    def refusal(self, call: nd.Call) -> nd.Refusal | None:
        if FLOAT64 in {spec.dtype for spec in (*call.inputs.values(), *call.outputs.values())}:
            return nd.Refusal("no fused RMSNorm of this device computes in float64")
        refusals = [refusal for _, refusal in self._cores(call)]
        return None if None in refusals else next(iter(refusals), nd.Refusal("no fused RMSNorm here takes float32"))

    def prepare(self, call: nd.Call) -> Callable[..., Any]:
        core = next(core for core, refusal in self._cores(call) if refusal is None)
        finish = _finisher(call, core, self._arithmetic_dtype("multiply", call, core.dtype))
        offset, total = call.options["weight_offset"], call.outputs.get("total")
        sum_dtype = self._arithmetic_dtype("add", call, total.dtype) if total else FLOAT32
        # Every result of a call that trains must be in the graph, even the sum of two frozen tensors.
        aliases_total = call.needs_grad and not _trains_source(call)

        def forward(
            x: Tensor, weight: Tensor | None, epsilon: float, bias: Tensor | None = None, residual: Tensor | None = None
        ) -> Any:
            if total is not None:
                x, returned = _two_branches(_cast(x, sum_dtype) + _cast(residual, sum_dtype), total.dtype)
            h = _cast(x, core.dtype)
            factor = _factor(weight, offset, core.dtype) if core.applies_weight else _ones(h, core)
            y = finish(core.norm(h, trainable_alias(factor) if core.aliases_weight else factor, epsilon), weight, bias)
            return y if total is None else (y, view(trainable_alias(returned)) if aliases_total else returned)

        return forward

    def _arithmetic_dtype(self, kernel: str, call: nd.Call, dtype: str) -> str:
        """Where the device lacks a half-precision kernel, so does the CPU that Paddle falls back to."""
        return dtype if self._system.has_kernel(kernel, call.device, dtype) else FLOAT32

    def _cores(self, call: nd.Call) -> Iterator[tuple[_Core, nd.Refusal | None]]:
        """Yield each possible fused call with its refusal, the cheapest first."""
        source = call.outputs.get("total", call.inputs["x"])
        trains = _trains_source(call)
        for dtype, applies_weight in _forms(call, source.dtype):
            x = nd.TensorSpec(source.shape, dtype, trains)
            weight = nd.TensorSpec(x.shape[-1:], dtype, applies_weight and call.inputs["weight"].needs_grad)
            for entry, norm in self._norms:
                if dtype in entry.dtypes and (entry.has_gradient or not (self.has_gradient and call.needs_grad)):
                    core, refusal = _Core(entry, norm, dtype, applies_weight), self._ask(entry, call, x, weight)
                    if refusal is not None and trains and not weight.needs_grad:
                        core = core._replace(aliases_weight=True)
                        refusal = self._ask(entry, call, x, weight._replace(needs_grad=True))
                    yield core, refusal

    def _ask(self, entry: Entry, call: nd.Call, x: nd.TensorSpec, weight: nd.TensorSpec) -> nd.Refusal | None:
        return entry.refusal(replace(call, inputs={"x": x, "weight": weight}, features=frozenset()), self._system)


def _trains_source(call: nd.Call) -> bool:
    return any(call.inputs[name].needs_grad for name in ("x", "residual") if name in call.inputs)


def _forms(call: nd.Call, dtype: str) -> Iterator[tuple[str, bool]]:
    """Yield each dtype that the fused call may have, and whether it applies the weight, without extra rounding."""
    features = call.features - {"residual"}
    if not features:
        yield dtype, True
    if call.options["round_to"] == dtype or features == {"no_weight"}:
        yield dtype, False
    if features.isdisjoint({"round_to", "no_weight"}):
        yield FLOAT32, True
    yield FLOAT32, False


def _two_branches(total: Tensor, dtype: str) -> tuple[Tensor, Tensor]:
    """Return the sum to normalise and the sum to output, whose gradients meet in a dtype that the device can add.

    Paddle 3.0 also fails on a backward from two results, if one is computed from the other.
    """
    first = _cast(total, dtype)
    if total.stop_gradient:
        return first, first
    return first, view(total) if first is total else _cast(total, dtype)


def _factor(weight: Tensor | None, offset: float, dtype: str) -> Tensor:
    return _cast(weight, dtype) + offset if offset else _cast(weight, dtype)


def _ones(h: Tensor, core: _Core) -> Tensor | None:
    if "no_weight" in core.entry.features and not core.aliases_weight:
        return None
    return constant(h.shape[-1], 1.0, core.dtype, h.place)


def _finisher(call: nd.Call, core: _Core, product_dtype: str) -> Callable[[Tensor, Any, Any], Tensor]:
    """Return a function that turns the fused call's output into the result, and rounds only once."""
    round_to, offset, out_dtype = call.options["round_to"], call.options["weight_offset"], call.outputs["y"].dtype
    has_product = not core.applies_weight and "weight" in call.inputs
    # One product in a half type rounds once as well.
    is_one_product = call.features.isdisjoint({"bias", "weight_offset", "mixed_dtypes"}) and out_dtype == core.dtype
    dtype = (product_dtype if has_product else core.dtype) if is_one_product else FLOAT32

    def finish(n: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        if round_to not in (None, core.dtype):
            n = _rounded(n, round_to)
        y = _cast(n, dtype) * _factor(weight, offset, dtype) if has_product else _cast(n, dtype)
        return _cast(y if bias is None else y + _cast(bias, dtype), out_dtype)

    return finish


def _rounded(values: Tensor, dtype: str) -> Tensor:
    """Round outside the graph, because casts in it would round the gradient too."""
    detached = values.detach()
    rounded = detached.astype(dtype).astype(FLOAT32)
    return rounded if values.stop_gradient else values + (rounded - detached)


def _cast(tensor: Any, dtype: str) -> Tensor:
    return tensor if tensor.dtype == getattr(paddle, dtype) else tensor.astype(dtype)
