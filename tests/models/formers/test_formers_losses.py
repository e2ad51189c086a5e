import numpy as np
import paddle
import pytest
from paddleformers.nn.criterion.interface import CriterionLayer
from paddleformers.nn.pp_model import CriterionLayerPipe
from paddleformers.transformers import LlamaConfig, LlamaForCausalLM

import normdispatch as nd
from models.comparing import assert_close, random_tensor
from models.language_models import (
    BATCH,
    IGNORED,
    LENGTH,
    SIZES,
    VOCABULARY,
    assert_zero_with_zero_gradients,
    left_padding,
    token_ids,
)
from models.library_source import classes_with_unguarded_average, load_from_source

NO_LABELS = paddle.full([BATCH, LENGTH], IGNORED, "int64")
SOME_LABELS = paddle.where(left_padding() > 0, token_ids(), NO_LABELS)

OPTIONS = {
    "plain": {},
    "recompute": {"recompute_granularity": "full"},
    "subbatches": {"loss_subbatch_sequence_length": 4},
    "filtered": {"use_filtered_label_loss": True},
    "multi-token": {"num_nextn_predict_layers": 1},
}


def build(cls=CriterionLayer, **options):
    config = LlamaConfig(**SIZES)
    for name, value in options.items():
        setattr(config, name, value)
    return cls(config)


def results(criterion, labels, **inputs):
    """The loss, the sum of the losses if there is one, and the gradient."""
    ahead = criterion.config.get("num_nextn_predict_layers", 0)
    if criterion.config.get("use_filtered_label_loss", False):
        labels = labels.reshape([1, -1])  # the stock code gathers from one row of logits
    logits = random_tensor([labels.shape[0], labels.shape[1] - ahead, VOCABULARY])
    logits.stop_gradient = False
    losses = criterion(logits, labels, mtp_logits=[2 * logits] * ahead, **inputs)
    losses = losses if isinstance(losses, tuple) else (losses,)
    losses[0].backward()
    return *losses, logits.grad


def assert_fixed(criterion, **inputs):
    expected = results(criterion, SOME_LABELS, **inputs)
    assert len(nd.patch(criterion).patched) == 1
    for ours, theirs in zip(results(criterion, SOME_LABELS, **inputs), expected, strict=True):
        assert_close(ours, theirs)
    for result in results(criterion, NO_LABELS, **{name: 0 * value for name, value in inputs.items()}):
        assert not result.numpy().any()


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_the_loss_keeps_its_values_and_is_zero_without_labels(options):
    assert_fixed(build(**options))


def test_the_loss_of_a_pipeline():
    assert_fixed(build(CriterionLayerPipe))


def test_a_loss_mask_keeps_its_weights():
    assert_fixed(build(), loss_mask=random_tensor([BATCH, LENGTH]).clip(min=0) / 100)


def test_without_labels_stock_gives_nan_and_every_patched_parameter_gets_a_zero_gradient():
    model = LlamaForCausalLM(LlamaConfig(**SIZES))
    model.config.fuse_rms_norm = False
    assert np.isnan(float(model(token_ids(), labels=NO_LABELS)[0]))
    nd.patch(model)
    assert_zero_with_zero_gradients(model, model(token_ids(), labels=NO_LABELS)[0])


def test_deepseeks_own_criterion_needs_no_fix():
    # Its module needs compiled ops.
    cls = load_from_source("paddleformers.transformers.deepseek_v3.modeling.DeepseekV3PretrainingCriterion")
    criterion = build(cls, num_nextn_predict_layers=0, moe_subbatch_token_num_before_dispatch=0)
    assert nd.patch(criterion).patched == ()
    for result in results(criterion, NO_LABELS):
        assert not result.numpy().any()


def test_only_classes_that_test_for_no_labels_divide_by_a_count_themselves():
    assert set(classes_with_unguarded_average("paddleformers")) == {
        "paddleformers.cli.train.ernie_pretrain.models.ernie.modeling.ErniePretrainingCriterion",
        "paddleformers.transformers.ernie4_5_moe_vl.model.modeling.ErniePretrainingCriterion",
    }
