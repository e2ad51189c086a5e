"""The rows for PaddleFormers."""

from dataclasses import replace
from typing import Any

import paddle
from paddle import Tensor

from normdispatch.models.attention.paddleformers import attention_function
from normdispatch.models.corrections import DIVISION_BY_COUNT
from normdispatch.models.libraries.library import Library, Row
from normdispatch.models.norms import rounding
from normdispatch.models.norms.formula import Branch, Formula
from normdispatch.models.replacement import Skip
from normdispatch.nn.reach import module_of


def _is_fused(layer: paddle.nn.Layer) -> bool:
    return bool(layer.config.fuse_rms_norm)


def _is_fused_by_default(layer: paddle.nn.Layer) -> bool:
    return bool(layer.config.get("fuse_rms_norm", True)) and "iluvatar" not in paddle.get_device()


def _gated(stock: object, x: Tensor, gate: Tensor | None = None) -> tuple[Tensor, dict[str, Any]]:
    return (None, {}) if gate is None else (x, {"gate": gate, "out_dtype": x.dtype})


def _pipeline_stage(stock: Any, args: Any) -> tuple[Tensor, dict[str, Any]]:
    return stock.__globals__["parse_args"](args)[0], {}


_FUSED = Branch(_is_fused, rounding.once_to_weight)

_COMMON = Formula(rounding.first_to_half_weight, branch=Branch(_is_fused_by_default, rounding.once_to_weight))
_ERNIE = Formula(rounding.first_to_half_weight, branch=_FUSED)
_ERNIE_VL = Formula(rounding.first_to_weight, branch=_FUSED)
_ALWAYS_FUSED = Formula(rounding.once_to_weight)
_ONE_PLUS_WEIGHT = Formula(rounding.once_to_input, epsilon="eps", weight_offset=1.0)
_GATED = Formula(rounding.first_to_input, inputs=_gated)
# This class inherits from the common RMSNorm, but borrows the forward of Qwen3NextRMSNorm.
_QWEN3_NEXT_PIPE = replace(_ONE_PLUS_WEIGHT, epsilon="variance_epsilon", inputs=_pipeline_stage)
_WITH_LINEAR = Skip("its norm is fused with a linear layer; turn that fusion off in the config to get a plain RMSNorm")

_MODELS = "paddleformers.transformers"
_DEEPSEEK_CLI = "paddleformers.cli.train.deepseek_v3_pretrain"
_ERNIE_CLI = "paddleformers.cli.train.ernie_pretrain.models.ernie"

NORMS: dict[str, Row] = {
    "paddleformers.nn.norm.RMSNorm": _COMMON,
    f"{_MODELS}.ernie4_5_moe_vl.model.modeling.RMSNorm": _ERNIE_VL,
    f"{_MODELS}.gemma3_text.modeling.Gemma3RMSNorm": _ONE_PLUS_WEIGHT,
    f"{_MODELS}.qwen3_next.modeling.Qwen3NextRMSNorm": _ONE_PLUS_WEIGHT,
    f"{_MODELS}.qwen3_next.modeling.Qwen3NextRMSNormGated": _GATED,
    f"{_MODELS}.qwen3_next.modeling.Qwen3NextRMSNormPipe": _QWEN3_NEXT_PIPE,
    f"{_DEEPSEEK_CLI}.modeling.DeepseekV2RMSNorm": _ALWAYS_FUSED,
    f"{_DEEPSEEK_CLI}.modeling.FusedRMSLinear": _WITH_LINEAR,
    f"{_DEEPSEEK_CLI}.modeling.FusedRMSLinearSingle": _WITH_LINEAR,
    f"{_ERNIE_CLI}.modeling.RMSNorm": _ERNIE,
    f"{_ERNIE_CLI}.modeling_moe.FusedLinearAddNorm": _WITH_LINEAR,
    f"{_ERNIE_CLI}.modeling_moe.FusedRMSLinear": _WITH_LINEAR,
}

# `CriterionLayer` divides at the end of a chain of functions. It also computes preference losses, which need no fix.
_SUPERVISED_LOSS = replace(
    DIVISION_BY_COUNT,
    marks=("sft_postprocess_loss",),
    applies_to=lambda layer: module_of(layer.loss_foward_fn) == "paddleformers.nn.criterion.sft_loss",
)
LOSSES: dict[str, Row] = {"paddleformers.nn.criterion.interface.CriterionLayer": _SUPERVISED_LOSS}
_FUNCTIONS = tuple(
    attention_function(f"paddleformers.nn.attention.{it}_attention.{it}_attention_forward", it)
    for it in ("eager", "sdpa", "flashmask")
)

LIBRARY = Library("paddleformers", ("1.2.0",), NORMS | LOSSES, _FUNCTIONS)
