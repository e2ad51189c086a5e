"""PaddleNLP's own tools give a patched model the results that they give a stock one."""

import paddle
import pytest
from paddlenlp import transformers
from paddlenlp.peft import LoRAConfig, LoRAModel
from paddlenlp.trainer import Trainer, TrainingArguments

import normdispatch as nd
from models.accuracy import StockRun
from models.comparing import random_tensor
from models.language_models import LAYERS, SIZES, calls_of, gradients, left_padding, token_ids
from models.nlp_families import small_model


def small_bert():
    paddle.seed(0)
    config = transformers.BertConfig(**SIZES, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    return transformers.BertForMaskedLM(config)


both_models = pytest.mark.parametrize("build", [lambda: small_model("Llama"), small_bert], ids=["Llama", "Bert"])


def with_lora(model):
    paddle.seed(1)
    model = LoRAModel(model, LoRAConfig(target_modules=[".*q_proj.*", ".*v_proj.*"], r=4, dtype="float32"))
    model.mark_only_lora_as_trainable()
    for name, parameter in model.named_parameters():
        if "lora_B" in name:  # At its initial zero, it would give lora_A no gradient.
            parameter.set_value(random_tensor(parameter.shape) / 10)
    return model


@both_models
@pytest.mark.parametrize("patch_first", [True, False])
def test_lora(build, patch_first):
    def run(model):
        return gradients(model, model(input_ids=token_ids(), labels=token_ids())[0])

    stock = StockRun(with_lora(build()).model, run)
    model = build()
    if patch_first:
        nd.patch(model)
    model = with_lora(model)
    if not patch_first:
        nd.patch(model)
    found = run(model.model)
    assert len(found) == 4 * LAYERS
    stock.assert_matches(found)
    assert calls_of("attention", backward=True) == LAYERS


@pytest.mark.parametrize("flash", [False, True])
def test_the_trainer_trains_and_saves_a_model_that_loads_as_stock(flash, tmp_path):
    def train(model):
        arguments = TrainingArguments(
            str(tmp_path), device="cpu", max_steps=2, per_device_train_batch_size=3, report_to=[], disable_tqdm=True
        )
        rows = [{"input_ids": it, "labels": it} for it in token_ids().numpy()]
        optimizer = paddle.optimizer.SGD(rate := paddle.optimizer.lr.StepDecay(0.1, 10), model.parameters())
        trainer = Trainer(model, args=arguments, train_dataset=rows, optimizers=(optimizer, rate))
        trainer.train()
        trainer.save_model()
        return dict(model.named_parameters())

    stock = StockRun(small_model("Llama"), train)
    model = small_model("Llama", use_flash_attention=flash)
    nd.patch(model)
    stock.assert_matches(train(model))
    assert calls_of("attention", backward=True) == 2 * LAYERS
    loaded = transformers.AutoModelForCausalLM.from_pretrained(str(tmp_path))
    assert type(loaded) is transformers.LlamaForCausalLM
    stock.assert_matches(dict(loaded.named_parameters()))


@pytest.mark.parametrize("full_graph", [True, False], ids=["ast", "sot"])
def test_to_static_of_bert(full_graph):
    def run(model):
        return model(token_ids())[0]

    model = small_bert().bert
    model.eval()
    stock = StockRun(model, run)
    nd.patch(model)
    stock.assert_matches(run(paddle.jit.to_static(model, full_graph=full_graph)))


def test_flash_attention_generates_the_plain_models_tokens_after_left_padding():
    def tokens(model):
        model.eval()
        options = {"max_new_tokens": 6, "decode_strategy": "greedy_search", "use_cache": True}
        return model.generate(token_ids(), attention_mask=left_padding(), **options)[0].tolist()

    flash = small_model("Llama", use_flash_attention=True)
    nd.patch(flash)
    assert tokens(flash) == tokens(small_model("Llama"))
    assert calls_of("attention") == 6 * LAYERS
