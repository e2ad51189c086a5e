"""Keep the names that pickles from 0.1.0 hold loadable.

A pickled patched layer names the module and class of its `Replacement`, and the functions in its fields. Python imports
this package before it looks for a module inside it, so the aliases are in place even if pickle is the first to import.
The names in `normdispatch.nn` have not moved.
"""

import sys
from types import ModuleType
from typing import Any

from normdispatch.models import losses, paddleformers, paddleformers_attention, paddlenlp, rms_norm, rounding
from normdispatch.models import paddlenlp_attention as nlp


def _alias(old_module: str, *moved: Any, **renamed: object) -> None:
    module = ModuleType(f"normdispatch.models.{old_module}")
    vars(module).update({member.__name__: member for member in moved}, **renamed)
    sys.modules[module.__name__] = module


_alias("attention.paddleformers_seams", RegistrySeam=paddleformers_attention.RegistryAdapter)
_alias("attention.paddlenlp_functions", **dict.fromkeys(["gemma", "llama", "mixtral", "qwen2"], nlp.attend))
_alias("attention.paddlenlp_seams", FunctionSeam=nlp.FunctionAdapter, MistralSeam=nlp.MistralAdapter)
_alias("losses.mends", losses.DividesByCount, losses.SelectsByCall, losses.SelectsByIndex, paddleformers.SupervisedLoss)
_alias(
    "rms_norm.paddleformers_table",
    paddleformers._gated,
    paddleformers._is_fused,
    paddleformers._is_fused_by_default,
    paddleformers._pipeline_stage,
)
_alias("rms_norm.paddlenlp_table", paddlenlp._is_fused, paddlenlp._is_fused_on_xpu, paddlenlp._is_inside_auto_cast)
_alias("rms_norm.spec", rms_norm.Branch, rms_norm.RMSNormSpec, rms_norm.single_input)
sys.modules["normdispatch.models.rms_norm.rounding"] = rounding
