"""The peer's side: transformers on torch, in float32, with its default attention."""

from __future__ import annotations

import torch
import transformers
from worker import IMAGES, LANGUAGE_MODEL, NEW_TOKENS, PROMPT_TOKENS, TOKENS, Work, serve, token_ids


def _language_model() -> torch.nn.Module:
    return transformers.AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL, dtype=torch.float32).eval()


def prefill() -> Work:
    model, ids = _language_model(), torch.tensor(token_ids(TOKENS))
    return torch.no_grad()(lambda: model(ids, use_cache=True))


def generate() -> Work:
    model, ids = _language_model(), torch.tensor(token_ids(PROMPT_TOKENS))
    lengths = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS}
    return lambda: model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths)


def bert() -> Work:
    model, ids = transformers.BertModel(transformers.BertConfig()).eval(), torch.tensor(token_ids(TOKENS))
    return torch.no_grad()(lambda: model(ids))


def bert_training() -> Work:
    model = transformers.BertForSequenceClassification(transformers.BertConfig()).train()
    ids, labels = torch.tensor(token_ids(TOKENS)), torch.tensor([1])
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)  # This is the default of its Trainer.

    def step() -> None:
        model(ids, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def resnet() -> Work:
    model, images = transformers.ResNetForImageClassification(transformers.ResNetConfig()).eval(), torch.randn(IMAGES)
    return torch.no_grad()(lambda: model(images))


WORKS = {it.__name__: it for it in (prefill, generate, bert, bert_training, resnet)} | {"generate_bfloat16": generate}

if __name__ == "__main__":
    serve(WORKS, torch.set_num_threads)
