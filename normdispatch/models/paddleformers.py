"""The tables and adapters for PaddleFormers, by module and class name. Subclasses need no entry."""

import sys
from dataclasses import dataclass, replace
from typing import Any

import paddle
from paddle import Tensor

from normdispatch.models import rounding
from normdispatch.models.decisions import Skip
from normdispatch.models.losses import SAFE_PADDLE, DividesByCount, LossFix
from normdispatch.models.rebinding import Forward, Proxy, is_defined_in, with_globals
from normdispatch.models.rms_norm import Branch, Normalise, RMSNormSpec
from normdispatch.nn.class_swap import LayerClass

RELEASES = ("1.2.0",)

_SFT_MODULE = "paddleformers.nn.criterion.sft_loss"


def _is_fused(layer: paddle.nn.Layer) -> bool:
    return bool(layer.config.fuse_rms_norm)


def _is_fused_by_default(layer: paddle.nn.Layer) -> bool:
    return bool(layer.config.get("fuse_rms_norm", True)) and "iluvatar" not in paddle.get_device()


def _gated(normalise: Normalise, base: LayerClass) -> Forward:
    def forward(self: paddle.nn.Layer, hidden_states: Tensor, gate: Tensor | None = None) -> Tensor:
        if gate is None:
            raise TypeError(f"{base.__name__} needs a gate")
        return normalise(self, hidden_states, gate=gate, out_dtype=hidden_states.dtype)

    return forward


def _pipeline_stage(normalise: Normalise, base: LayerClass) -> Forward:
    parse_args = base.forward.__globals__["parse_args"]

    def forward(self: paddle.nn.Layer, args: Any) -> Tensor:
        return normalise(self, parse_args(args)[0])

    return forward


_FUSED = Branch(_is_fused, rounding.once_to_weight)

_COMMON = RMSNormSpec(rounding.first_to_half_weight, branch=Branch(_is_fused_by_default, rounding.once_to_weight))
_ERNIE = RMSNormSpec(rounding.first_to_half_weight, branch=_FUSED)
_ERNIE_VL = RMSNormSpec(rounding.first_to_weight, branch=_FUSED)
_ALWAYS_FUSED = RMSNormSpec(rounding.once_to_weight)
_ONE_PLUS_WEIGHT = RMSNormSpec(rounding.once_to_input, epsilon="eps", weight_offset=1.0)
_GATED = RMSNormSpec(rounding.first_to_input, adapter=_gated)
# This class inherits from the common RMSNorm, but borrows the forward of Qwen3NextRMSNorm.
_QWEN3_NEXT_PIPE = replace(_ONE_PLUS_WEIGHT, epsilon="variance_epsilon", adapter=_pipeline_stage)
_WITH_LINEAR = Skip("its norm is fused with a linear layer; turn that fusion off in the config to get a plain RMSNorm")

_MODELS = "paddleformers.transformers"
_DEEPSEEK_CLI = "paddleformers.cli.train.deepseek_v3_pretrain"
_ERNIE_CLI = "paddleformers.cli.train.ernie_pretrain.models.ernie"

NORMS: dict[str, RMSNormSpec | Skip] = {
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


@dataclass(frozen=True)
class SupervisedLoss(LossFix):
    """`CriterionLayer` divides by the count at the end of a chain of functions."""

    description = DividesByCount.description

    def applies_to(self, layer: paddle.nn.Layer) -> bool:
        # The same class also computes preference losses, which need no fix.
        return is_defined_in(layer.loss_foward_fn, _SFT_MODULE)

    def fix(self, stock: Forward) -> Forward:
        sft = sys.modules[_SFT_MODULE]
        average = with_globals(sft.sft_postprocess_loss, paddle=SAFE_PADDLE)
        calculate = with_globals(sft.sft_calculate_loss, sft_postprocess_loss=average)
        single = with_globals(sft.sft_loss_forward, sft_calculate_loss=calculate)
        multiple = with_globals(sft.mtp_sft_loss_forward, sft_loss_forward=single)
        fixed = {sft.sft_loss_forward: single, sft.mtp_sft_loss_forward: multiple}

        def forward(layer: paddle.nn.Layer, *arguments: Any, **keywords: Any) -> Any:
            function = fixed.get(layer.loss_foward_fn)
            return stock(Proxy(layer, loss_foward_fn=function) if function else layer, *arguments, **keywords)

        return forward


LOSSES: dict[str, LossFix] = {"paddleformers.nn.criterion.interface.CriterionLayer": SupervisedLoss()}
