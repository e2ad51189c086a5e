"""The rows for ppdiffusers. Its adaptive layers hold norms, which are patched as any are."""

from typing import Any

from paddle import Tensor

from normdispatch.models.libraries.library import Library
from normdispatch.models.norms import rounding
from normdispatch.models.norms.formula import Formula


def _from_any_axis(stock: object, x: Tensor, begin_norm_axis: int | None = None) -> tuple[Tensor, dict[str, Any]]:
    """The stock class fixes the axis at 2, which is the last one of the inputs that it can take."""
    return x, {} if begin_norm_axis is None else {"begin_norm_axis": begin_norm_axis}


_T5 = Formula(rounding.first_to_half_weight)

LIBRARY = Library(
    "ppdiffusers",
    ("0.29.0",),
    {
        "ppdiffusers.models.normalization.RMSNorm": Formula(rounding.once_to_input, "epsilon", inputs=_from_any_axis),
        "ppdiffusers.models.t5_film_transformer.T5LayerNorm": _T5,
        "ppdiffusers.transformers.t5.modeling.T5LayerNorm": _T5,
    },
)
