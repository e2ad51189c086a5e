"""`vendor.composed`: RMSNorm with any option, from a fused normalisation and a few of Paddle's elementwise ops.

No vendor's kernel rounds before the weight, as Llama does in half precision. Given a weight of ones it need not, and
that weight can be made trainable, which keeps clear of the gradient kernels that fail on a frozen one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

import normdispatch as nd

from ._entry import FLOAT32, FLOAT64, NARROW, Entry
from ._system import System, filled

DTYPES = NARROW
FEATURES = ("bias", "residual", "no_weight", "mixed_dtypes", "weight_offset", "round_to", "out_dtype")


class _Core(NamedTuple):
    """The fused call in the middle."""

    entry: Entry
    norm: Callable[..., Any]
    dtype: str
    applies_weight: bool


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
        finish = _finisher(call, core)
        total = call.outputs.get("total")

        def forward(
            x: Tensor, weight: Tensor | None, epsilon: float, bias: Tensor | None = None, residual: Tensor | None = None
        ) -> Any:
            if total is not None:
                x = _cast(x, total.dtype) + _cast(residual, total.dtype)
            h = _cast(x, core.dtype)
            y = finish(core.norm(h, weight if core.applies_weight else _ones(h, core), epsilon), weight, bias)
            return y if total is None else (y, x)

        return forward

    def _cores(self, call: nd.Call) -> Iterator[tuple[_Core, nd.Refusal | None]]:
        """The cheapest first."""
        source = call.outputs.get("total", call.inputs["x"])
        trains = any(call.inputs[name].needs_grad for name in ("x", "residual") if name in call.inputs)
        forms = [(source.dtype, True)] if call.features <= {"residual"} else []
        if call.options["round_to"] == source.dtype or call.features - {"residual"} == {"no_weight"}:
            forms.append((source.dtype, False))
        for dtype, applies_weight in [*forms, (FLOAT32, False)]:
            x = nd.TensorSpec(source.shape, dtype, trains)
            weight = call.inputs["weight"] if applies_weight else x._replace(shape=x.shape[-1:])
            inner = replace(call, inputs={"x": x, "weight": weight}, features=frozenset())
            for entry, norm in self._norms:
                if dtype in entry.dtypes and (entry.has_gradient or not (self.has_gradient and call.needs_grad)):
                    yield _Core(entry, norm, dtype, applies_weight), entry.refusal(inner, self._system)


def _ones(h: Tensor, core: _Core) -> Tensor | None:
    if "no_weight" in core.entry.features:
        return None
    ones = filled(h.shape[-1], 1.0, core.dtype, h.place)
    ones.stop_gradient = h.stop_gradient
    return ones


def _finisher(call: nd.Call, core: _Core) -> Callable[[Tensor, Any, Any], Tensor]:
    """From the normalised value to the result, rounded once."""
    if core.applies_weight:
        return lambda n, weight, bias: n
    round_to, offset, out_dtype = call.options["round_to"], call.options["weight_offset"], call.outputs["y"].dtype
    # One product in a half type rounds once as well.
    is_one_product = call.features.isdisjoint({"bias", "weight_offset", "mixed_dtypes"}) and out_dtype == core.dtype
    dtype = core.dtype if is_one_product else FLOAT32

    def finish(n: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        if round_to not in (None, core.dtype):
            n = _rounded(n, round_to)
        y = _cast(n, dtype)
        if weight is not None:
            y = y * (_cast(weight, dtype) + offset if offset else _cast(weight, dtype))
        return _cast(y if bias is None else y + _cast(bias, dtype), out_dtype)

    return finish


def _rounded(values: Tensor, dtype: str) -> Tensor:
    """Casts in the graph would round the gradient too."""
    constant = values.detach()
    rounded = constant.astype(dtype).astype(FLOAT32)
    return rounded if values.stop_gradient else values + (rounded - constant)


def _cast(tensor: Any, dtype: str) -> Tensor:
    return tensor if tensor.dtype == getattr(paddle, dtype) else tensor.astype(dtype)
