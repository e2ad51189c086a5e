import copy
import gc
import importlib.util
import linecache
import pickle
import traceback

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed.fleet.utils import recompute
from paddle.nn import functional as F

import normdispatch as nd
from models.accuracy import StockRun
from models.core import inline_layers as layers
from models.language_models import calls_of
from models.zoo import loss_of, values
from normdispatch.models.attention import fused
from normdispatch.models.deferred import Deferred
from support.tensors import assert_close

BATCH, HEADS, QUERIES, KEYS, DIM = 2, 3, 5, 7, 4


def inputs():
    shapes = [BATCH, HEADS, QUERIES, DIM], *[[BATCH, HEADS, KEYS, DIM]] * 2, [BATCH, 1, QUERIES, KEYS]
    tensors = [values(*shape, seed=seed).detach() for seed, shape in enumerate(shapes)]
    for tensor in tensors:
        tensor.stop_gradient = False
    return tensors


def outputs_and_gradients(layer, **options):
    tensors = inputs()
    outputs = layer(*tensors, **options)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    assert {type(it) for it in outputs} == {paddle.Tensor}
    sum(map(loss_of, outputs)).backward()
    gradients = {name: it.grad for name, it in zip("qkvm", tensors, strict=True) if it.grad is not None}
    return dict(enumerate(outputs)) | gradients


def assert_patch_keeps(layer, run=outputs_and_gradients):
    stock = StockRun(layer, run)
    patch = nd.patch(layer)
    assert patch.patched
    assert not patch.skipped
    nd.reset_stats()
    stock.assert_matches(run(layer))
    assert not nd.stats().fallbacks


@pytest.mark.parametrize("cls", layers.FUSED)
def test_steps_that_fit_run_as_the_fused_op(cls):
    assert_patch_keeps(cls())
    assert calls_of("attention") == (2 if cls is layers.Recomputed else 1)
    assert calls_of("attention", backward=True) == 1
    assert calls_of("attention.matmul") == 0


@pytest.mark.parametrize("cls", layers.GUARDED)
def test_other_steps_run_as_they_are_around_guarded_products(cls):
    assert_patch_keeps(cls())
    assert (calls_of("attention"), calls_of("attention.matmul")) == (0, 2)


def test_paddles_attention_function_runs_as_the_fused_op():
    class Spelled(layers.Operators):
        def forward(self, *tensors):
            return super().forward(*tensors).transpose([0, 2, 1, 3])

    stock, layer = StockRun(Spelled(), outputs_and_gradients), layers.Functional()
    nd.patch(layer)
    nd.reset_stats()
    stock.assert_matches(outputs_and_gradients(layer))
    assert calls_of("attention") == 1


@pytest.mark.parametrize("axes", [[QUERIES, KEYS], [HEADS, QUERIES, KEYS]])
def test_a_mask_of_lower_rank_broadcasts_in_paddles_attention_function(axes):
    layer, (*operands, _), mask = layers.Functional(), inputs(), values(*axes)
    nd.patch(layer)
    assert_close(
        layer(*operands, mask),
        layers.Operators()(*(it.astype("float64") for it in (*operands, mask))).numpy().swapaxes(1, 2),
    )


class Causal(nn.Layer):
    def forward(self, q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, attn_mask=mask, is_causal=True)


@pytest.mark.parametrize(("queries", "keys"), [(3, 6), (6, 3), (4, 4), (1, 5)])
@pytest.mark.parametrize("has_mask", [False, True])
def test_paddles_attention_function_keeps_its_meaning_of_causal(queries, keys, has_mask):
    def run(layer):
        tensors = [values(2, length, 3, 4, seed=seed).detach() for seed, length in enumerate([queries, keys, keys])]
        tensors[2].stop_gradient = False
        output = layer(*tensors, values(2, 1, queries, keys) if has_mask else None)
        return {"output": output, "v": paddle.grad(loss_of(output), tensors[2])[0]}

    try:
        run(Causal())
    except RuntimeError:
        pytest.skip("this Paddle has no such function for the CPU")
    assert_patch_keeps(Causal(), run)
    assert calls_of("attention") == 1


def test_the_layers_of_a_model_share_one_copy_of_their_mask():
    layer, (q, k, v, mask) = layers.Operators(), inputs()
    nd.patch(layer)
    mask, kept = mask.detach(), []
    for change in 0, 0, 1:
        mask.set_value(mask + change * values(*mask.shape, seed=7))
        kept.append((layer(q, k, v, mask), fused._last_mask[0]()))
        assert_close(kept[-1][0], layers.Operators()(*(it.astype("float64") for it in (q, k, v, mask))).numpy())
    assert kept[0][1] is kept[1][1] is not kept[2][1]


def test_a_forward_that_is_replaced_after_the_patch_runs(monkeypatch):
    layer = layers.Operators()
    nd.patch(layer)
    monkeypatch.setattr(layers.Operators, "forward", layers.Linear.forward)
    assert_patch_keeps(layers.Operators())
    assert calls_of("attention.matmul") == 2
    np.testing.assert_array_equal(layer(*inputs()), layers.Linear()(*inputs()))


def test_returned_weights_are_in_the_outputs_graph_on_every_call():
    layer = layers.ReturnsWeights()
    assert_patch_keeps(layer)
    for _ in range(2):
        output, weights = layer(*inputs())
        assert paddle.grad(output.sum(), weights)[0].numpy().any()
    assert (calls_of("attention"), calls_of("attention.matmul")) == (0, 6)


def test_returned_weights_are_those_that_were_applied_under_dropout():
    class Own(layers.ReturnsWeights):
        def forward(self, *tensors):
            return super().forward(*tensors)

    layer, tensors = Own(dropout=0.5), inputs()
    nd.patch(layer)
    for _ in range(2):
        output, weights = layer(*tensors)
        weights = weights.numpy()
        assert 0.3 < (weights == 0).mean() < 0.7
        assert_close(output, weights.astype(np.float64) @ tensors[2].numpy())


@pytest.mark.parametrize("wanted", [False, True])
def test_weights_that_the_caller_drops_are_not_computed(wanted):
    assert_patch_keeps(layers.DropsWeights(), lambda layer: outputs_and_gradients(layer, output_attentions=wanted))
    assert (calls_of("attention"), calls_of("attention.matmul")) == ((0, 2) if wanted else (1, 0))


def test_a_hook_gets_real_weights():
    layer, seen = layers.DropsWeights(), []
    nd.patch(layer)
    layer.attention.register_forward_post_hook(lambda _, given, outputs: seen.extend(map(type, (outputs, *outputs))))
    layer(*inputs())
    assert seen == [tuple, paddle.Tensor, paddle.Tensor]


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("cache", [None, "Cache", "StaticCache"])
def test_multi_head_attention(cache, need_weights):
    def run(layer):
        x, memory = values(BATCH, QUERIES, 12), values(BATCH, KEYS, 10, seed=1)
        given = None if cache is None else layer.gen_cache(memory, memory, layer.StaticCache)
        given = layer.Cache(*given) if cache == "Cache" else given
        keep = paddle.arange(KEYS * (2 if cache == "Cache" else 1)) != 1
        outputs = layer(x, memory, memory, keep, given)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        assert len(outputs) == 1 + need_weights + bool(cache)
        assert not cache or type(outputs[-1]) is getattr(layer, cache)
        loss_of(outputs[0]).backward()
        gradients = {name: it.grad for name, it in layer.named_parameters() if "weight" in name}
        return dict(enumerate(paddle.utils.flatten(outputs))) | gradients

    assert_patch_keeps(nn.MultiHeadAttention(12, HEADS, kdim=10, vdim=10, need_weights=need_weights), run)
    assert (calls_of("attention"), calls_of("attention.matmul")) == ((0, 2) if need_weights else (1, 0))


def test_dropout_is_replayed_under_recompute_and_off_in_eval():
    layer, x = nn.MultiHeadAttention(12, HEADS, dropout=0.5), values(BATCH, QUERIES, 12)
    nd.patch(layer)
    gradients = []
    for run in (layer, lambda x: recompute(layer, x, use_reentrant=False)):
        paddle.seed(3)
        layer.clear_gradients()
        loss_of(run(x)).backward()
        gradients.append(layer.q_proj.weight.grad.numpy())
    np.testing.assert_array_equal(*gradients)
    assert not np.array_equal(layer(x), layer(x))
    layer.eval()
    np.testing.assert_array_equal(layer(x), layer(x))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_a_copy_is_patched_and_undo_restores_it(duplicate):
    layer = layers.Operators()
    nd.patch(layer)
    layer = duplicate(layer)
    nd.reset_stats()
    layer(*inputs())
    nd.patch(layer).undo()
    layer(*inputs())
    assert calls_of("attention") == 1


def test_nothing_deferred_outlives_the_call():
    layer = layers.Helpers()
    nd.patch(layer)
    gc.collect()
    gc.disable()
    try:
        layer(*inputs())
        assert not [it for it in gc.get_objects() if type(it) is Deferred]
    finally:
        gc.enable()


def test_an_error_is_paddles_and_points_at_the_users_line():
    layer, (q, k, v, mask) = layers.Operators(), inputs()
    nd.patch(layer)
    with pytest.raises(ValueError, match="Broadcast") as caught:
        layer(q, k, v, mask[..., :2])
    assert "scores += mask" in [it.line for it in traceback.extract_tb(caught.tb)]


def test_a_projection_is_not_mentioned():
    patch = nd.patch(layers.Projection())
    assert patch.patched == patch.skipped == ()


SOURCE = """
import paddle
class Mixer(paddle.nn.Layer):
    def forward(self, q, k, v, mask):
        return paddle.nn.functional.softmax(q @ k.transpose([0, 1, 3, 2]) * 2) @ v
"""


def test_a_class_without_source_is_named_in_the_summary():
    namespace = {"__name__": "typed_in"}
    exec(SOURCE, namespace)
    (skipped,) = nd.patch(namespace["Mixer"]()).skipped
    assert "source is missing" in skipped.reason


def test_a_file_that_was_edited_after_its_import_is_not_trusted(tmp_path):
    file = tmp_path / "edited.py"
    file.write_text(SOURCE)
    spec = importlib.util.spec_from_file_location("edited", file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    file.write_text(SOURCE.replace("* 2", "/ 2"))
    linecache.checkcache()
    (skipped,) = nd.patch(module.Mixer()).skipped
    assert "has changed" in skipped.reason


def test_a_fused_op_of_paddles_is_named_in_the_summary():
    (skipped,) = nd.patch(paddle.incubate.nn.FusedMultiHeadAttention(8, 2)).skipped
    assert "fused_multi_head_attention, which is not guarded" in skipped.reason


def test_decoding_on_the_cpu_returns_to_the_stock_code_and_a_prefill_does_not():
    layer = nn.MultiHeadAttention(8, 2)
    layer.eval()
    one, several = values(2, 1, 8), values(2, 5, 8)
    with paddle.no_grad():
        expected = layer(one, several, several).numpy()
        nd.patch(layer)
        for _ in range(3):
            assert_close(layer(one, several, several), expected)
        assert nd.stats().calls == {("attention", "cpu"): 1}
        layer(several), layer(several)
    layer(one, several, several)
    assert nd.stats().calls == {("attention", "cpu"): 4}


def test_decoding_through_a_flash_op_never_does():
    layer = layers.Functional()
    nd.patch(layer)
    with paddle.no_grad():
        for _ in range(3):
            layer(*[values(2, 3, 1, 4)] * 3, None)
    assert nd.stats().calls == {("attention", "cpu"): 3}
