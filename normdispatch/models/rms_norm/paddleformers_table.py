"""The RMSNorm classes of PaddleFormers 1.2.0, by module and class name. Subclasses need no entry."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import paddle
from paddle import Tensor

from normdispatch.models.rms_norm import rounding
from normdispatch.models.rms_norm.spec import Branch, Normalise, RMSNormSpec
from normdispatch.models.rule import Skip
from normdispatch.nn.class_swap import LayerClass


def _is_fused(layer: paddle.nn.Layer) -> bool:
    return bool(layer.config.fuse_rms_norm)


def _is_fused_by_default(layer: paddle.nn.Layer) -> bool:
    return bool(layer.config.get("fuse_rms_norm", True)) and "iluvatar" not in paddle.get_device()


def _gated(normalise: Normalise, base: LayerClass) -> Callable[..., Any]:
    def forward(self: paddle.nn.Layer, hidden_states: Tensor, gate: Tensor | None = None) -> Tensor:
        if gate is None:
            raise TypeError(f"{base.__name__} needs a gate")
        normalised = normalise(self, hidden_states)
        return (normalised * paddle.nn.functional.silu(gate.astype("float32"))).astype(hidden_states.dtype)

    return forward


def _pipeline_stage(normalise: Normalise, base: LayerClass) -> Callable[..., Any]:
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
# It inherits from the common RMSNorm, but borrows the forward of Qwen3NextRMSNorm.
_QWEN3_NEXT_PIPE = replace(_ONE_PLUS_WEIGHT, epsilon="variance_epsilon", adapter=_pipeline_stage)
_WITH_LINEAR = Skip("its norm is fused with a linear layer; turn that fusion off in the config to get a plain RMSNorm")

_MODELS = "paddleformers.transformers"
_DEEPSEEK_CLI = "paddleformers.cli.train.deepseek_v3_pretrain"
_ERNIE_CLI = "paddleformers.cli.train.ernie_pretrain.models.ernie"

TABLE: dict[str, RMSNormSpec | Skip] = {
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
