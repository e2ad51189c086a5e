"""The losses of PaddleNLP 3.0.0b4 and PaddleFormers 1.2.0 that fail on a batch without labels."""

import paddle

from normdispatch.models.losses.mends import (
    SFT_MODULE,
    DividesByCount,
    Mend,
    SelectsByCall,
    SelectsByIndex,
    SupervisedLoss,
)
from normdispatch.models.rebinding import is_defined_in
from normdispatch.models.rule import Change, Skip, swap_forward
from normdispatch.models.tables import foreign_forward, full_name
from normdispatch.nn.class_swap import earlier_swap, stock_class

_INLINE = Skip("its loss is part of the model's forward, and is NaN if the loss mask is all zeros")
_FRESH_ZERO = Skip("for a batch without labels its generator loss is a new zero, which gives no gradients")

_MODELS = "paddlenlp.transformers"

TABLE: dict[str, Mend | Skip] = {
    f"{_MODELS}.bloom.modeling.BloomPretrainingCriterion": SelectsByIndex(),
    f"{_MODELS}.chatglm_v2.modeling.ChatGLMv2PretrainingCriterion": DividesByCount(),
    f"{_MODELS}.convbert.modeling.ConvBertPretrainingCriterion": _FRESH_ZERO,
    f"{_MODELS}.electra.modeling.ElectraPretrainingCriterion": _FRESH_ZERO,
    f"{_MODELS}.electra.modeling.ErnieHealthPretrainingCriterion": _FRESH_ZERO,
    f"{_MODELS}.gemma.modeling.GemmaPretrainingCriterion": SelectsByIndex(gathers_with="ConcatSePMaskedLoss"),
    f"{_MODELS}.glm.modeling.GLMForConditionalGeneration": _INLINE,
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
    f"{_MODELS}.yuan.modeling.YuanForCausalLM": _INLINE,
    "paddlenlp.experimental.transformers.bloom.modeling.BloomPretrainingCriterion": SelectsByIndex(),
    "paddleformers.nn.criterion.interface.CriterionLayer": SupervisedLoss(),
}


def loss_rule(layer: paddle.nn.Layer) -> Change | Skip | None:
    """The `Rule` for losses. The nearest class that is in the table decides."""
    if swap := earlier_swap(layer, Mend):
        return swap
    for base in stock_class(layer).__mro__:
        entry = TABLE.get(full_name(base))
        if isinstance(entry, Skip):
            return entry
        if isinstance(entry, SupervisedLoss) and not is_defined_in(layer.loss_foward_fn, SFT_MODULE):
            return None  # a preference loss
        if entry is not None:
            return foreign_forward(base) or swap_forward(layer, base, entry, calls_helpers=True)
    return None
