"""Our side: PaddleNLP and paddle.vision, enabled and patched."""

from __future__ import annotations

from typing import Any

import llama
import paddle
from paddlenlp import transformers
from worker import IMAGES, NEW_TOKENS, PROMPT_TOKENS, TOKENS, Work, serve, token_ids

import normdispatch as nd


def _patched(model: Any, is_training: bool = False) -> Any:
    model.train() if is_training else model.eval()
    nd.patch(model)
    return model


def prefill() -> Work:
    model, ids = _patched(llama.load(llama.working_copy())[0]), paddle.to_tensor(token_ids(TOKENS))
    return paddle.no_grad()(lambda: model(ids, use_cache=True))


def generate(dtype: str = "float32") -> Work:
    model, ids = _patched(llama.load(llama.working_copy(), dtype)[0]), paddle.to_tensor(token_ids(PROMPT_TOKENS))
    lengths = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS}
    return lambda: model.generate(ids, attention_mask=paddle.ones_like(ids), decode_strategy="greedy_search", **lengths)


def generate_bfloat16() -> Work:
    return generate("bfloat16")


def bert() -> Work:
    model, ids = _patched(transformers.BertModel(transformers.BertConfig())), paddle.to_tensor(token_ids(TOKENS))
    return paddle.no_grad()(lambda: model(ids))


def bert_training() -> Work:
    model = _patched(transformers.BertForSequenceClassification(transformers.BertConfig()), is_training=True)
    ids, labels = paddle.to_tensor(token_ids(TOKENS)), paddle.to_tensor([1])
    optimizer = paddle.optimizer.AdamW(1e-5, parameters=model.parameters())

    def step() -> None:
        model(ids, labels=labels)[0].backward()
        optimizer.step()
        optimizer.clear_grad()

    return step


def resnet() -> Work:
    model, images = _patched(paddle.vision.models.resnet50()), paddle.randn(IMAGES)
    return paddle.no_grad()(lambda: model(images))


WORKS = {it.__name__: it for it in (prefill, generate, generate_bfloat16, bert, bert_training, resnet)}

if __name__ == "__main__":
    nd.enable()
    serve(WORKS, lambda count: nd.settings().num_threads == count or nd.configure(num_threads=count))
    if nd.stats().fallbacks:
        raise SystemExit(f"these are not the figures of our kernels:\n{nd.stats()}")
