"""Open the pickles of 0.1.0 and 0.2.0, which name the classes that described a patch in those releases.

Python imports this package before it looks for a module inside it, so the old modules are in place even if pickle is
the first to import. Each name in them gives a class that only keeps what was stored.
"""

import functools
import sys
from types import ModuleType
from typing import Any

from normdispatch.models import libraries, rules  # noqa: F401
from normdispatch.models.attention.rule import ATTENTION
from normdispatch.models.norms.formula import Formula
from normdispatch.models.norms.register import LAYER_NORM, RMS_NORM, ROUNDINGS
from normdispatch.models.replacement import FROM_TABLE
from normdispatch.nn.class_swap import LayerClass, Recipe

_OF_0_1_0 = """attention.paddleformers_seams attention.paddlenlp_functions attention.paddlenlp_seams losses.mends
    rms_norm.paddleformers_table rms_norm.paddlenlp_table rms_norm.rounding rms_norm.spec"""
_OF_0_2_0 = """inline inline.adapter layer_norm losses paddle_norms paddleformers paddleformers_attention paddlenlp
    paddlenlp_attention ppdiffusers rms_norm rounding"""
_FIELDS = "epsilon", "weight", "bias", "weight_offset"


class Stored:
    def __new__(cls, *items: Any) -> "Stored":
        return super().__new__(cls)

    def recipe_for(self, base: LayerClass) -> Recipe:
        name, fields = type(self).__name__, vars(self)
        if name.endswith("NormSpec"):
            rounding, options = fields["rounding"].__name__, {it: fields[it] for it in _FIELDS}
            row = libraries.row_of(base)
            is_row = (
                isinstance(row, Formula) and row.rounding.__name__ == rounding and options.items() <= vars(row).items()
            )
            # A user's description has one of three roundings, and may have taken the place of a row.
            named = next((word for word, it in ROUNDINGS.items() if it.__name__ == rounding), None)
            if named and not is_row:
                return LAYER_NORM if name == "LayerNormSpec" else RMS_NORM, {"rounding": named, **options}
        elif name.endswith(("Adapter", "Seam")) and not libraries.row_of(base):
            return fields.get("role", ATTENTION), {}
        return FROM_TABLE


@functools.cache
def _stored_class(name: str) -> type[Stored]:
    if name.startswith("__"):
        raise AttributeError(name)
    return type(name, (Stored,), {})


for _name in f"{_OF_0_1_0} {_OF_0_2_0}".split():
    sys.modules[f"{__package__}.{_name}"] = _module = ModuleType(f"{__package__}.{_name}")
    vars(_module)["__getattr__"] = _stored_class
