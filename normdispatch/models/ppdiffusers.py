"""The table for ppdiffusers, by module and class name. Its adaptive layers hold norms, which are patched as any are."""

import paddle
from paddle import Tensor

from normdispatch.models import rounding
from normdispatch.models.decisions import Skip
from normdispatch.models.rebinding import Forward
from normdispatch.models.rms_norm import Normalise, RMSNormSpec
from normdispatch.nn.class_swap import LayerClass

RELEASES = ("0.29.0",)


def _from_any_axis(normalise: Normalise, base: LayerClass) -> Forward:
    """The stock class fixes the axis at 2, which is the last one of the inputs that it can take."""

    def forward(self: paddle.nn.Layer, hidden_states: Tensor, begin_norm_axis: int | None = None) -> Tensor:
        if begin_norm_axis is None:
            return normalise(self, hidden_states)
        return normalise(self, hidden_states, begin_norm_axis=begin_norm_axis)

    return forward


_T5 = RMSNormSpec(rounding.first_to_half_weight)

NORMS: dict[str, RMSNormSpec | Skip] = {
    "ppdiffusers.models.normalization.RMSNorm": RMSNormSpec(rounding.once_to_input, "epsilon", adapter=_from_any_axis),
    "ppdiffusers.models.t5_film_transformer.T5LayerNorm": _T5,
    "ppdiffusers.transformers.t5.modeling.T5LayerNorm": _T5,
}
