"""The rows for PaddleNLP."""

from dataclasses import replace

import paddle
from paddle.amp.auto_cast import amp_state

from normdispatch.models.attention.paddle_functions import AS_FLASH_KERNELS, WITH_SEQUENCE_FIRST
from normdispatch.models.attention.paddlenlp import attention_function, causal_test, repeat_kv
from normdispatch.models.corrections import DIVISION_BY_COUNT, MEAN_OF_SELECTION, NEW_ZERO
from normdispatch.models.libraries.library import Library, Row
from normdispatch.models.norms import rounding
from normdispatch.models.norms.formula import Branch, Formula
from normdispatch.models.replacement import Replacement, Skip
from normdispatch.nn.reach import reach


def _is_fused(layer: paddle.nn.Layer) -> bool:
    return bool(layer.config.use_fused_rms_norm)


def _is_fused_on_xpu(layer: paddle.nn.Layer) -> bool:
    return bool(paddle.is_compiled_with_xpu()) and _is_fused(layer)


def _is_inside_auto_cast(layer: paddle.nn.Layer) -> bool:
    return bool(amp_state())


def _has_flash_config(layer: paddle.nn.Layer) -> bool:
    return bool(getattr(getattr(layer, "config", None), "use_flash_attention", False))


_FUSED = Branch(_is_fused, rounding.once_to_weight)

_LLAMA = Formula(rounding.first_to_half_weight, branch=_FUSED)
_MISTRAL = Formula(rounding.first_to_input)
_MIXTRAL = Formula(rounding.first_to_half_weight_or_float32)
_DEEPSEEK = replace(_MIXTRAL, branch=Branch(_is_fused_on_xpu, rounding.once_from_cast_input))
_QWEN = Formula(rounding.first_to_input, epsilon="eps", branch=_FUSED)
_GEMMA = Formula(rounding.first_to_input, weight_offset=1.0, rounds_offset=True, branch=_FUSED)
_CHATGLM = Formula(rounding.once_to_input, epsilon="epsilon")
_MT5 = Formula(rounding.first_to_float16_weight)
_T5 = replace(_MT5, branch=Branch(_is_inside_auto_cast, rounding.first_to_float16))
_WEIGHTLESS = Formula(rounding.once_to_input, epsilon="_epsilon", weight=None)
_INFERENCE = Formula(rounding.once_to_input, begin_norm_axis=1)
_INFERENCE_EPS = replace(_INFERENCE, epsilon="eps")
_DEBERTA = Formula(rounding.first_to_input, bias="bias", is_centred=True)
_SQUEEZEBERT = Formula(rounding.once_to_input, "_epsilon", bias="bias", is_centred=True, has_channels_first=True)
_WHOLE_STACK = Skip("it runs a whole decoder stack through fused ops, so it has no norm layer to replace")
_DIVISION_IN_MODEL = replace(DIVISION_BY_COUNT, is_traced=False)

_MODELS = "paddlenlp.transformers"
_EXPERIMENTAL = "paddlenlp.experimental.transformers"

NORMS: dict[str, Row] = {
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

LOSSES: dict[str, Row] = {
    f"{_MODELS}.bloom.modeling.BloomPretrainingCriterion": MEAN_OF_SELECTION,
    f"{_MODELS}.chatglm_v2.modeling.ChatGLMv2PretrainingCriterion": DIVISION_BY_COUNT,
    f"{_MODELS}.convbert.modeling.ConvBertPretrainingCriterion": NEW_ZERO,
    f"{_MODELS}.electra.modeling.ElectraPretrainingCriterion": NEW_ZERO,
    f"{_MODELS}.electra.modeling.ErnieHealthPretrainingCriterion": NEW_ZERO,
    f"{_MODELS}.gemma.modeling.GemmaPretrainingCriterion": MEAN_OF_SELECTION,
    f"{_MODELS}.glm.modeling.GLMForConditionalGeneration": _DIVISION_IN_MODEL,
    f"{_MODELS}.gpt.modeling.GPTPretrainingCriterion": DIVISION_BY_COUNT,
    f"{_MODELS}.gpt.modeling_auto.GPTPretrainingCriterionAuto": MEAN_OF_SELECTION,
    f"{_MODELS}.gpt.modeling_network.GPTPretrainingCriterionNet": MEAN_OF_SELECTION,
    f"{_MODELS}.llama.modeling_auto.LlamaPretrainingCriterion3DAuto": MEAN_OF_SELECTION,
    f"{_MODELS}.llama.modeling_network.LlamaPretrainingCriterionNet": MEAN_OF_SELECTION,
    f"{_MODELS}.mistral.modeling.MistralPretrainingCriterion": MEAN_OF_SELECTION,
    f"{_MODELS}.mixtral.modeling.MixtralPretrainingCriterion": MEAN_OF_SELECTION,
    f"{_MODELS}.qwen.modeling.QWenPretrainingCriterion": MEAN_OF_SELECTION,
    f"{_MODELS}.qwen.modeling_auto.QWenPretrainingCriterionAuto": MEAN_OF_SELECTION,
    f"{_MODELS}.qwen.modeling_network.QWenPretrainingCriterionNet": MEAN_OF_SELECTION,
    f"{_MODELS}.yuan.modeling.YuanForCausalLM": _DIVISION_IN_MODEL,
    f"{_EXPERIMENTAL}.bloom.modeling.BloomPretrainingCriterion": MEAN_OF_SELECTION,
}

_WITH_A_FUNCTION = {"gemma": "Gemma", "llama": "Llama", "mixtral": "Mixtral", "qwen2": "Qwen2", "qwen2_moe": "Qwen2Moe"}
_LLAMA_LIKE = _WITH_A_FUNCTION | {"mistral": "Mistral"}
_KEEPS_PADDING = Replacement(
    "its stock code, which now keeps the padding mask when it decodes with flash attention",
    tuple(causal_test(f"{_MODELS}.{it}.modeling.is_casual_mask") for it in _LLAMA_LIKE),
    is_traced=False,
    applies_to=lambda layer: _has_flash_config(layer) and "is_casual_mask" in reach(type(layer).forward).names,
)
FLASH_CONFIGS: dict[str, Row] = {
    f"{_MODELS}.chatglm_v2.modeling.SelfAttention": Replacement(
        "nd.attention under use_flash_attention, with the batch in its right place",
        (WITH_SEQUENCE_FIRST,),
        is_traced=False,
    ),
    **{f"{_MODELS}.{folder}.modeling.{name}Model": _KEEPS_PADDING for folder, name in _LLAMA_LIKE.items()},
}
_FUNCTIONS = (
    *(
        it
        for name in _WITH_A_FUNCTION
        for it in attention_function(f"{_MODELS}.{name}.modeling.scaled_dot_product_attention")
    ),
    *(repeat_kv(f"{_MODELS}.{it}.modeling.repeat_kv", axis=1 if it == "mistral" else 2) for it in _LLAMA_LIKE),
    *AS_FLASH_KERNELS,
)

LIBRARY = Library("paddlenlp", ("2.8.1", "3.0.0b4"), NORMS | LOSSES | FLASH_CONFIGS, _FUNCTIONS)
