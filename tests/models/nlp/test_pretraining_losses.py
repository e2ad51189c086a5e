"""The losses that take more than logits and labels: those of ELECTRA and its kin, and those inside GLM and Yuan."""

import copy
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from paddlenlp import transformers
from paddlenlp.transformers.model_outputs import BaseModelOutputWithPast

import normdispatch as nd
from models.accuracy import StockRun
from models.comparing import assert_close, random_tensor
from models.language_models import (
    BATCH,
    IGNORED,
    LENGTH,
    VOCABULARY,
    assert_zero_with_zero_gradients,
    calls_of,
    token_ids,
)

CONFIG = SimpleNamespace(vocab_size=VOCABULARY, gen_weight=1.0, disc_weight=50.0)
CRITERIA = {
    "Electra": lambda: transformers.ElectraPretrainingCriterion(CONFIG),
    "ErnieHealth": lambda: transformers.ErnieHealthPretrainingCriterion(CONFIG),
    "ConvBert": lambda: transformers.ConvBertPretrainingCriterion(**vars(CONFIG)),
}


def run(family, criterion, has_labels):
    """Return the loss, and the gradients of the logits that matter only where there are labels."""
    labels = token_ids() if has_labels else paddle.full([BATCH, LENGTH], IGNORED, "int64")
    replaced, visible = paddle.full([BATCH, LENGTH], int(has_labels), "int64"), paddle.ones([BATCH, LENGTH], "bool")
    shapes = [BATCH, LENGTH, VOCABULARY], [BATCH, LENGTH, 3], [BATCH, LENGTH], [2, 4]
    generated, selected, detected, pooled = logits = [random_tensor(shape) for shape in shapes]
    for tensor in logits:
        tensor.stop_gradient = False
    if family == "ErnieHealth":
        loss, sparse = criterion(generated, labels, detected, selected, pooled, replaced, visible)[0], logits[:2]
    else:
        loss, sparse = criterion(generated, detected, labels, replaced, visible), logits[:1]
    loss.backward()
    return loss, [tensor.grad for tensor in sparse]


@pytest.mark.parametrize("family", CRITERIA)
def test_with_labels_the_loss_and_gradients_are_kept(family):
    criterion = CRITERIA[family]()
    expected, expected_grads = run(family, criterion, True)
    assert len(nd.patch(criterion).patched) == 1
    loss, grads = run(family, criterion, True)
    for ours, theirs in zip([loss, *grads], [expected, *expected_grads], strict=True):
        assert_close(ours, theirs)


@pytest.mark.parametrize("family", CRITERIA)
def test_without_labels_the_generator_gets_zero_gradients_and_not_none(family):
    criterion = CRITERIA[family]()
    expected, missing = run(family, criterion, False)
    assert all(grad is None for grad in missing)
    nd.patch(criterion)
    loss, grads = run(family, copy.deepcopy(criterion), False)
    assert_close(loss, expected)
    assert not any(grad.numpy().any() for grad in grads)
    assert calls_of("masked_mean") == len(grads)


def glm():
    sizes = {"hidden_size": 16, "num_layers": 1, "num_attention_heads": 2, "max_sequence_length": 32}
    config = transformers.GLMConfig(vocab_size=VOCABULARY, output_predict=True, **sizes)

    def loss(model, mask):
        visible = paddle.ones([BATCH, 1, LENGTH, LENGTH]).astype("float32")
        return model(token_ids(), attention_mask=visible, labels=token_ids(), loss_mask=mask)[0]

    return transformers.GLMForConditionalGeneration(config), loss


class YuanBody(paddle.nn.Embedding):
    """Yuan's own body raises on Paddle 3.3, where it builds its causal mask."""

    def forward(self, input_ids, **options):
        return BaseModelOutputWithPast(last_hidden_state=super().forward(input_ids))


def yuan():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.YuanConfig(
        vocab_size=VOCABULARY, use_loss_mask=True, pad_token_id=0, eod_token=1, sep_token=2, **sizes
    )
    config.causal_mask = config.reset_attention_mask = config.reset_position_ids = False
    config.max_position_embeddings = 32

    def loss(model, mask):
        model.get_loss_mask = lambda *_: mask.reshape([-1])
        return model(token_ids(), labels=token_ids()).loss

    model = transformers.YuanForCausalLM(config)
    model.yuan = YuanBody(VOCABULARY, config.hidden_size)
    return model, loss


@pytest.mark.parametrize("build", [glm, yuan])
def test_a_loss_inside_a_model_keeps_its_value_and_may_have_no_labels(build):
    model, loss = build()
    model.eval()
    weights = random_tensor([BATCH, LENGTH]).clip(min=0)
    assert np.isnan(float(loss(model, 0 * weights)))
    stock = StockRun(model, lambda it: loss(it, weights))
    assert nd.patch(model).patched[0].name == ""
    stock.assert_matches(loss(model, weights))
    assert_zero_with_zero_gradients(model, loss(model, 0 * weights))


def test_a_model_with_a_loss_inside_can_still_be_traced():
    model, loss = glm()
    model.eval()
    weights = paddle.ones([BATCH, LENGTH])
    stock = StockRun(model, lambda it: loss(it, weights))
    nd.patch(model)
    stock.assert_matches(loss(paddle.jit.to_static(model, full_graph=True), weights))


def test_a_loss_that_branches_on_tensors_still_runs_under_sot():
    criterion = CRITERIA["Electra"]()
    expected, _ = run("Electra", criterion, True)
    nd.patch(criterion)
    loss, _ = run("Electra", paddle.jit.to_static(criterion, full_graph=False), True)
    assert_close(loss.reshape([]), expected)
