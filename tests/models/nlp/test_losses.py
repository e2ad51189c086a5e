import copy
import importlib
import pickle
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from paddlenlp.transformers.gemma import modeling as gemma

import normdispatch as nd
from models.comparing import assert_close, random_tensor
from models.language_models import (
    BATCH,
    IGNORED,
    LENGTH,
    VOCABULARY,
    assert_zero_with_zero_gradients,
    calls_of,
    left_padding,
    token_ids,
)
from models.library_source import classes_with_unguarded_average, load_from_source
from models.nlp_families import FAMILIES, small_model
from normdispatch.models.corrections import DIVISION_BY_COUNT
from normdispatch.models.libraries.paddlenlp import LOSSES
from support.ranks import run_ranks

FIXED = [path for path in LOSSES if LOSSES[path].is_traced]
TAKE_A_MASK = [path for path in FIXED if path.endswith(("BloomPretrainingCriterion", "GPTPretrainingCriterion"))]
NO_LABELS = paddle.full([BATCH, LENGTH], IGNORED, "int64")
SOME_LABELS = paddle.where(left_padding() > 0, token_ids(), NO_LABELS)


def build(path, **options):
    if ".experimental." in path:  # the package needs compiled ops
        return load_from_source(path)(pad_token_id=IGNORED)
    module, name = path.rsplit(".", 1)
    cls = getattr(importlib.import_module(module), name)
    config = {"tensor_parallel_degree": 1, "sep_parallel_degree": 1, "ignore_index": IGNORED, "vocab_size": VOCABULARY}
    return cls() if "Bloom" in name else cls(SimpleNamespace(**config | options))


def loss_and_gradient(criterion, *inputs):
    logits = random_tensor([BATCH, LENGTH, VOCABULARY])
    logits.stop_gradient = False
    loss = criterion(logits, *inputs)
    loss.backward()
    return loss, logits.grad


def assert_fix_keeps(criterion, *inputs):
    expected = loss_and_gradient(criterion, *inputs)
    assert len(nd.patch(criterion).patched) == 1
    for ours, theirs in zip(loss_and_gradient(criterion, *inputs), expected, strict=True):
        assert_close(ours, theirs)


def assert_zero(criterion, *inputs):
    loss, gradient = loss_and_gradient(criterion, *inputs)
    assert (loss.shape, float(loss)) == ([], 0)
    assert not gradient.numpy().any()


def test_the_table_names_every_unguarded_average_in_the_source():
    harmless = {
        "paddlenlp.losses.rdrop.RDropLoss",  # it sums its selection
        "paddlenlp.transformers.speecht5.modeling.SpeechT5GuidedMultiheadAttentionLoss",  # it selects by length
    }
    assert set(classes_with_unguarded_average("paddlenlp")) - harmless == set(LOSSES)


@pytest.mark.parametrize("path", FIXED)
def test_a_fixed_loss_keeps_its_values(path):
    assert_fix_keeps(build(path), SOME_LABELS)
    assert calls_of("masked_mean") == (0 if LOSSES[path] is DIVISION_BY_COUNT else 1)


@pytest.mark.parametrize("path", FIXED)
def test_without_labels_stock_gives_nan_and_the_fix_gives_zero(path):
    criterion = build(path)
    assert np.isnan(float(criterion(random_tensor([BATCH, LENGTH, VOCABULARY]), NO_LABELS)))
    nd.patch(criterion)
    assert_zero(criterion, NO_LABELS)


@pytest.mark.parametrize("path", TAKE_A_MASK)
def test_a_loss_mask_keeps_its_weights_and_may_be_all_zeros(path):
    criterion, weights = build(path), random_tensor([BATCH * LENGTH]).clip(min=0) / 100
    assert_fix_keeps(criterion, token_ids(), weights)
    assert_zero(criterion, token_ids(), 0 * weights)


def test_gemma_still_gathers_the_losses_of_its_other_ranks(monkeypatch):
    gather = SimpleNamespace(apply=lambda losses, axis, group: paddle.concat([losses, 3 * losses], axis))
    groups = SimpleNamespace(get_sep_parallel_group=lambda: None)
    monkeypatch.setattr(gemma, "ConcatSePMaskedLoss", gather)
    monkeypatch.setattr(gemma.fleet, "get_hybrid_communicate_group", lambda: groups)
    assert_fix_keeps(build(f"{gemma.__name__}.GemmaPretrainingCriterion", sep_parallel_degree=2), SOME_LABELS)


def test_a_loss_may_still_replace_its_parallel_cross_entropy():
    criterion = small_model("Mistral").criterion
    criterion.enable_parallel_cross_entropy, criterion.loss_func = True, paddle.nn.Identity()
    nd.patch(criterion)
    with pytest.warns(UserWarning, match="vocab_size should be split"):
        assert_zero(criterion, NO_LABELS)
    assert isinstance(criterion.loss_func, paddle.nn.CrossEntropyLoss)


@pytest.mark.parametrize(
    "name", ["MistralPretrainingCriterion", "GPTPretrainingCriterion", "GPTPretrainingCriterionNet"]
)
@pytest.mark.parametrize("full_graph", [True, False], ids=["ast", "sot"])
def test_the_fix_survives_copying_and_to_static(name, full_graph):
    criterion = build(next(path for path in FIXED if path.endswith(name)))
    expected, _ = loss_and_gradient(criterion, SOME_LABELS)
    nd.patch(criterion)
    traced = paddle.jit.to_static(pickle.loads(pickle.dumps(copy.deepcopy(criterion))), full_graph=full_graph)
    assert_close(loss_and_gradient(traced, SOME_LABELS)[0], expected)
    assert_zero(traced, NO_LABELS)


@pytest.mark.parametrize("family", FAMILIES)
def test_without_labels_every_parameter_gets_a_zero_gradient(family):
    model = small_model(family)
    nd.patch(model)
    assert_zero_with_zero_gradients(model, model(token_ids(), labels=NO_LABELS)[0])


def test_a_loss_of_an_unnamed_release_is_left(monkeypatch):
    monkeypatch.setattr("paddlenlp.__version__", "4.0.0")
    (skipped,) = nd.patch(build(FIXED[0])).skipped
    assert "not 4.0.0" in skipped.reason


def test_two_ranks_keep_training_when_only_one_has_labels():
    ranks = run_ranks(Path(__file__).with_name("programs") / "train_with_labels_on_one_rank.py", 2, timeout=240)
    assert [rank.stdout.count("trained") for rank in ranks] == [2, 2]
