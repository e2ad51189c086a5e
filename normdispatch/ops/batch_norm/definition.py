"""Batch norm's local steps as the dispatcher sees them. They get arguments that `functional` has checked."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from normdispatch.dispatch.contract import Call, TensorSpec
from normdispatch.dispatch.dtypes import compute_dtype
from normdispatch.dispatch.op import Description, Op, size_bucket
from normdispatch.ops.batch_norm import composed, sampling


class _Step(Op):
    """A step over x. Its last option is `channels_last`."""

    required = ("x",)
    options: ClassVar[tuple[str, ...]]
    like_x: ClassVar[tuple[str, ...]] = ()  # the outputs
    per_channel: ClassVar[tuple[str, ...]] = ()

    def describe(self, inputs: Mapping[str, TensorSpec], options: tuple[Any, ...]) -> Description:
        x, named = inputs["x"], dict(zip((*self.options, "channels_last"), options, strict=True))
        wide = compute_dtype(x.dtype)
        vector = TensorSpec((x.shape[-1 if named["channels_last"] else 1],), wide)
        outputs = dict.fromkeys(self.like_x, TensorSpec(x.shape, x.dtype)) | dict.fromkeys(self.per_channel, vector)
        features = {
            "channels_last": named["channels_last"],
            "no_weight": "weight" not in inputs,
            "no_bias": "bias" not in inputs,
            "global_stats": "dbias" not in inputs,
            "mixed_dtypes": any(spec.dtype != wide for name, spec in inputs.items() if name not in ("x", "grad")),
        }
        return Description(outputs, named, frozenset(name for name in self.features if features[name]))

    def call_class(self, call: Call) -> object:
        x, channels_last = call.inputs["x"], call.options["channels_last"]
        channels = x.shape[-1 if channels_last else 1]
        inner = 1 if channels_last else x.size // (x.shape[0] * channels)
        return (
            channels_last,
            call.options.get("epsilon"),
            len(x.shape),
            channels,
            inner % 8,
            *map(size_bucket, (inner, x.size)),
        )

    def precisions(self, call: Call) -> Iterable[str | None]:
        # Sums over half-precision values are owed in float32 all the same.
        return [spec.dtype for spec in call.outputs.values()]


class Moments(_Step):
    name = "batch_norm.moments"
    inputs = positional = ("x",)
    options = ()
    per_channel = ("mean", "variance")
    features = frozenset({"channels_last"})
    composed_forward = staticmethod(composed.moments)
    sample_forward = staticmethod(sampling.moments)


class Normalise(_Step):
    name = "batch_norm.normalise"
    inputs = ("x", "mean", "variance", "weight", "bias")
    options = ("epsilon",)
    positional = (*inputs, *options)
    like_x = ("y",)
    features = frozenset({"channels_last", "no_weight", "no_bias", "mixed_dtypes"})
    composed_forward = staticmethod(composed.normalise)
    sample_forward = staticmethod(sampling.normalise)


class Sums(_Step):
    name = "batch_norm.sums"
    inputs = ("x", "grad", "mean", "variance")
    options = ("epsilon",)
    positional = (*inputs, *options)
    per_channel = ("dweight", "dbias")
    features = frozenset({"channels_last", "mixed_dtypes"})
    composed_forward = staticmethod(composed.sums)
    sample_forward = staticmethod(sampling.sums)


class InputGradient(_Step):
    name = "batch_norm.input_gradient"
    inputs = ("x", "grad", "mean", "variance", "weight", "dweight", "dbias")
    options = ("epsilon", "count")
    positional = (*inputs, *options)
    like_x = ("dx",)
    features = frozenset({"channels_last", "no_weight", "global_stats", "mixed_dtypes"})
    composed_forward = staticmethod(composed.input_gradient)
    sample_forward = staticmethod(sampling.input_gradient)


class Running(Op):
    name = "batch_norm.running"
    inputs = required = ("running_mean", "running_var", "mean", "variance")
    positional = (*inputs, "momentum")
    features = frozenset({"mixed_dtypes"})
    composed_forward = staticmethod(composed.running)
    sample_forward = staticmethod(sampling.running)

    def describe(self, inputs: Mapping[str, TensorSpec], options: tuple[Any, ...]) -> Description:
        outputs = {"new_mean": inputs["running_mean"], "new_variance": inputs["running_var"]}
        is_mixed = len({spec.dtype for spec in inputs.values()}) > 1
        return Description(outputs, {"momentum": options[0]}, self.features if is_mixed else frozenset())

    def call_class(self, call: Call) -> object:
        return call.inputs["mean"].shape


MOMENTS, NORMALISE, SUMS, INPUT_GRADIENT, RUNNING = Moments(), Normalise(), Sums(), InputGradient(), Running()
