"""The tables for PaddleNLP, by module and class name. Subclasses need no entry."""

from dataclasses import replace

import paddle
from paddle import Tensor
from paddle.amp.auto_cast import amp_state

from normdispatch.models import rounding
from normdispatch.models.decisions import Skip
from normdispatch.models.layer_norm import LayerNormSpec
from normdispatch.models.losses import DividesByCount, DividesInModel, LossFix, NewZero, SelectsByCall, SelectsByIndex
from normdispatch.models.rebinding import Forward
from normdispatch.models.rms_norm import Branch, Normalise, RMSNormSpec
from normdispatch.nn.class_swap import LayerClass

RELEASES = ("2.8.1", "3.0.0b4")


def _is_fused(layer: paddle.nn.Layer) -> bool:
    return bool(layer.config.use_fused_rms_norm)


def _is_fused_on_xpu(layer: paddle.nn.Layer) -> bool:
    return bool(paddle.is_compiled_with_xpu()) and _is_fused(layer)


def _is_inside_auto_cast(layer: paddle.nn.Layer) -> bool:
    return bool(amp_state())


def _channels_first(normalise: Normalise, base: LayerClass) -> Forward:
    def forward(self: paddle.nn.Layer, x: Tensor) -> Tensor:
        return normalise(self, x.transpose([0, 2, 1])).transpose([0, 2, 1])

    return forward


_FUSED = Branch(_is_fused, rounding.once_to_weight)

_LLAMA = RMSNormSpec(rounding.first_to_half_weight, branch=_FUSED)
_MISTRAL = RMSNormSpec(rounding.first_to_input)
_MIXTRAL = RMSNormSpec(rounding.first_to_half_weight_or_float32)
_DEEPSEEK = replace(_MIXTRAL, branch=Branch(_is_fused_on_xpu, rounding.once_from_cast_input))
_QWEN = RMSNormSpec(rounding.first_to_input, epsilon="eps", branch=_FUSED)
_GEMMA = RMSNormSpec(rounding.first_to_input, weight_offset=1.0, rounds_offset=True, branch=_FUSED)
_CHATGLM = RMSNormSpec(rounding.once_to_input, epsilon="epsilon")
_MT5 = RMSNormSpec(rounding.first_to_float16_weight)
_T5 = replace(_MT5, branch=Branch(_is_inside_auto_cast, rounding.first_to_float16))
_WEIGHTLESS = RMSNormSpec(rounding.once_to_input, epsilon="_epsilon", weight=None)
_INFERENCE = RMSNormSpec(rounding.once_to_input, begin_norm_axis=1)
_INFERENCE_EPS = replace(_INFERENCE, epsilon="eps")
_DEBERTA = LayerNormSpec(rounding.first_to_input, bias="bias")
_SQUEEZEBERT = LayerNormSpec(rounding.once_to_input, epsilon="_epsilon", bias="bias", adapter=_channels_first)
_WHOLE_STACK = Skip("it runs a whole decoder stack through fused ops, so it has no norm layer to replace")

_MODELS = "paddlenlp.transformers"
_EXPERIMENTAL = "paddlenlp.experimental.transformers"

NORMS: dict[str, RMSNormSpec | Skip] = {
    f"{_MODELS}.chatglm_v2.modeling.RMSNorm": _CHATGLM,
    f"{_MODELS}.deberta.modeling.DebertaLayerNorm": _DEBERTA,
    f"{_MODELS}.deepseek_v2.modeling.DeepseekV2RMSNorm": _DEEPSEEK,
    f"{_MODELS}.ernie_code.modeling.ErnieCodeLayerNorm": _MT5,
    f"{_MODELS}.gau_alpha.modeling.Norm": _WEIGHTLESS,
    f"{_MODELS}.gemma.modeling.GemmaRMSNorm": _GEMMA,
    f"{_MODELS}.jamba.modeling.JambaRMSNorm": _MISTRAL,
    f"{_MODELS}.llama.modeling.LlamaRMSNorm": _LLAMA,
    f"{_MODELS}.llama.modeling_auto.LlamaRMSNormAuto": _LLAMA,
    f"{_MODELS}.llama.modeling_network.LlamaRMSNormNet": _LLAMA,
    f"{_MODELS}.mamba.modeling.MambaRMSNorm": _MISTRAL,
    f"{_MODELS}.mistral.modeling.MistralRMSNorm": _MISTRAL,
    f"{_MODELS}.mixtral.modeling.MixtralRMSNorm": _MIXTRAL,
    f"{_MODELS}.mt5.modeling.MT5LayerNorm": _MT5,
    f"{_MODELS}.qwen.modeling.QWenRMSNorm": _QWEN,
    f"{_MODELS}.qwen.modeling_auto.QWenRMSNormAuto": _QWEN,
    f"{_MODELS}.qwen.modeling_network.QWenRMSNormNet": _QWEN,
    f"{_MODELS}.qwen2.modeling.Qwen2RMSNorm": _LLAMA,
    f"{_MODELS}.qwen2_moe.modeling.Qwen2MoeRMSNorm": _LLAMA,
    f"{_MODELS}.roformerv2.modeling.Norm": _WEIGHTLESS,
    f"{_MODELS}.squeezebert.modeling.SqueezeBertLayerNorm": _SQUEEZEBERT,
    f"{_MODELS}.t5.modeling.T5LayerNorm": _T5,
    f"{_MODELS}.yuan.modeling.YuanRMSNorm": _MISTRAL,
    f"{_EXPERIMENTAL}.deepseek_v2.modeling.DeepseekV2RMSNorm": _INFERENCE_EPS,
    f"{_EXPERIMENTAL}.llama.modeling.FusedLlamaRMSNorm": _INFERENCE,
    f"{_EXPERIMENTAL}.mixtral.modeling.FusedMixtralRMSNorm": _INFERENCE,
    f"{_EXPERIMENTAL}.qwen.modeling.FusedQWenRMSNorm": _INFERENCE_EPS,
    f"{_EXPERIMENTAL}.qwen2.modeling.FusedQwen2RMSNorm": _INFERENCE_EPS,
    f"{_EXPERIMENTAL}.qwen2_moe.modeling.FusedQwen2MoeRMSNorm": _INFERENCE_EPS,
    f"{_EXPERIMENTAL}.fused_transformer_layers.FusedMultiTransformerAvx": _WHOLE_STACK,
    f"{_EXPERIMENTAL}.fused_transformer_layers.FusedMultiTransformerBase": _WHOLE_STACK,
}

LOSSES: dict[str, LossFix] = {
    f"{_MODELS}.bloom.modeling.BloomPretrainingCriterion": SelectsByIndex(),
    f"{_MODELS}.chatglm_v2.modeling.ChatGLMv2PretrainingCriterion": DividesByCount(),
    f"{_MODELS}.convbert.modeling.ConvBertPretrainingCriterion": NewZero(),
    f"{_MODELS}.electra.modeling.ElectraPretrainingCriterion": NewZero(),
    f"{_MODELS}.electra.modeling.ErnieHealthPretrainingCriterion": NewZero(("gen_loss_fct", "disc_mts_loss_fct")),
    f"{_MODELS}.gemma.modeling.GemmaPretrainingCriterion": SelectsByIndex(gathers_with="ConcatSePMaskedLoss"),
    f"{_MODELS}.glm.modeling.GLMForConditionalGeneration": DividesInModel(),
    f"{_MODELS}.gpt.modeling.GPTPretrainingCriterion": DividesByCount(),
    f"{_MODELS}.gpt.modeling_auto.GPTPretrainingCriterionAuto": SelectsByCall(),
    f"{_MODELS}.gpt.modeling_network.GPTPretrainingCriterionNet": SelectsByCall(),
    f"{_MODELS}.llama.modeling_auto.LlamaPretrainingCriterion3DAuto": SelectsByCall(),
    f"{_MODELS}.llama.modeling_network.LlamaPretrainingCriterionNet": SelectsByCall(),
    f"{_MODELS}.mistral.modeling.MistralPretrainingCriterion": SelectsByIndex(),
    f"{_MODELS}.mixtral.modeling.MixtralPretrainingCriterion": SelectsByIndex(),
    f"{_MODELS}.qwen.modeling.QWenPretrainingCriterion": SelectsByIndex(),
    f"{_MODELS}.qwen.modeling_auto.QWenPretrainingCriterionAuto": SelectsByCall(),
    f"{_MODELS}.qwen.modeling_network.QWenPretrainingCriterionNet": SelectsByCall(),
    f"{_MODELS}.yuan.modeling.YuanForCausalLM": DividesInModel(),
    f"{_EXPERIMENTAL}.bloom.modeling.BloomPretrainingCriterion": SelectsByIndex(),
}
