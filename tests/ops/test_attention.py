import itertools

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute
from paddle.static import InputSpec

import normdispatch as nd
from normdispatch.dtypes import FLOATS
from support.attention import check_attention, small_blocks
from support.tensors import assert_close, normal, tensor, values

NAMES = ("query", "key", "value", "mask")


def operands(dtype="float32", queries=3, keys=5, trainable=False, batch=2):
    shapes = (batch, queries, 4, 8), (batch, keys, 2, 8), (batch, keys, 2, 8)
    return [tensor(normal(*shape, seed=i), dtype, trainable) for i, shape in enumerate(shapes)]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("key_heads", [4, 2, 1])
@pytest.mark.parametrize(("queries", "keys"), [(7, 7), (1, 9), (5, 40), (6, 4)])
def test_matches_the_reference(attention_path, dtype, key_heads, queries, keys):
    check_attention(queries, keys, key_heads, dtype, causal=True)
    assert nd.stats().backward_calls.keys() & {("attention", "cpu"), ("masked_softmax", "cpu")}


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_weights_come_from_the_steps(dtype):
    check_attention(dtype=dtype, causal=True, return_weights=True)
    steps = {("attention.matmul", "composed"): 2, ("masked_softmax", "cpu"): 1}
    assert nd.stats().calls == nd.stats().backward_calls == steps


def test_each_block_has_its_own_softmax_which_backward_repeats():
    with nd.use_backends("composed"), small_blocks(2):
        check_attention(queries=5)
    assert nd.stats().calls["masked_softmax", "composed"] == 6
    assert nd.stats().backward_calls["masked_softmax", "composed"] == 3


@pytest.mark.parametrize("form", ["composed.bmm", "composed.matrices", "host"])
def test_each_form_of_the_product(form):
    nd.configure(disable=["cpu:attention"])
    with nd.use_backends("cpu", form):
        check_attention(scale=0.2)
    assert nd.stats().calls["attention.matmul", form] == nd.stats().backward_calls["attention.matmul", form] == 2


@pytest.mark.parametrize("frozen", [c for n in range(1, 4) for c in itertools.combinations(NAMES, n)], ids="+".join)
def test_every_pattern_of_frozen_inputs(attention_path, frozen):
    check_attention(frozen=frozen)


def test_float16_scores_do_not_overflow(attention_path):
    query, key = tensor(np.full((1, 1, 1, 64), 200), "float16"), tensor(np.full((1, 2, 1, 64), 200), "float16")
    assert nd.attention(query, key, tensor([[[[1]], [[3]]]], "float16")).tolist() == [[[[2]]]]


def test_dropout_scales_the_weights_that_it_keeps_and_only_in_training():
    inputs = operands(queries=30, keys=50)
    plain, weights = nd.attention(*inputs), nd.attention(*inputs, return_weights=True)[1]
    assert nd.attention(*inputs, dropout=0.25, training=False).tolist() == plain.tolist()
    paddle.seed(0)
    output, dropped = nd.attention(*inputs, dropout=0.25, return_weights=True)
    kept = values(dropped) != 0
    assert 0.72 < kept.mean() < 0.78
    assert_close(dropped, kept * values(weights) / 0.75)
    assert_close(output, np.einsum("bhqk,bkhd->bqhd", values(dropped), values(inputs[2]).repeat(2, 2)))


def test_slices_of_a_fused_projection_are_valid_and_left_alone(attention_path):
    fused = tensor(normal(2, 5, 4, 24), trainable=True)
    slices = [fused[..., start : start + 8] for start in (0, 8, 16)]
    copies = [tensor(values(part), trainable=True) for part in slices]
    for inputs in (slices, copies):
        nd.attention(*inputs, causal=True).backward(tensor(normal(2, 5, 4, 8)))
    assert_close(fused.grad, np.concatenate([values(part.grad) for part in copies], -1))
    assert not any(part.is_contiguous() for part in slices)


@pytest.mark.parametrize("sizes", [{"queries": 1}, {"keys": 1}])
def test_a_gradient_accumulates_when_no_copy_is_needed(attention_path, sizes):
    inputs = operands(trainable=True, **sizes)
    output = nd.attention(*inputs)
    output.backward(retain_graph=True)
    once = [values(t.grad) for t in inputs]
    output.backward()
    for t, grad in zip(inputs, once, strict=True):
        assert_close(t.grad, 2 * grad)


def test_second_order_matches_finite_differences(attention_path):
    def slope_and_curvature(shift):
        inputs = operands("float64", trainable=True)
        directions = [tensor(normal(*t.shape, seed=7), "float64") for t in inputs]
        output = nd.attention(*(t + shift * d for t, d in zip(inputs, directions, strict=True)), causal=True)
        result = [(output * output).sum()]
        for create_graph in (True, False):
            grads = paddle.grad(result[-1], inputs, create_graph=create_graph)
            result.append(sum((g * d).sum() for g, d in zip(grads, directions, strict=True)))
        return [part.item() for part in result[1:]]

    step = 2.0**-16
    difference = (slope_and_curvature(step)[0] - slope_and_curvature(-step)[0]) / (2 * step)
    assert slope_and_curvature(0.0)[1] == pytest.approx(difference, rel=1e-7)


@pytest.mark.parametrize("reentrant", [True, False])
def test_recompute(attention_path, reentrant):
    inputs, plain = operands(trainable=True), operands(trainable=True)
    recompute(lambda *t: nd.attention(*t), *inputs, use_reentrant=reentrant, preserve_rng_state=False).backward()
    nd.attention(*plain).backward()
    assert [t.grad.tolist() for t in inputs] == [t.grad.tolist() for t in plain]


@pytest.mark.parametrize("sizes", [{"queries": 0}, {"keys": 0}, {"batch": 0}], ids=str)
def test_zero_size(sizes):
    inputs = operands(trainable=True, **sizes)
    output = nd.attention(*inputs, causal=True)
    weights = nd.attention(*inputs, causal=True, return_weights=True)[1]
    output.sum().backward()
    (batch, queries, heads, _), keys = inputs[0].shape, inputs[1].shape[1]
    assert (output.shape, weights.shape) == (inputs[0].shape, [batch, heads, queries, keys])
    assert not values(output).any()
    assert all(t.grad.shape == t.shape and not values(t.grad).any() for t in inputs)


class Attends(paddle.nn.Layer):
    def forward(self, query, key, padding):
        output = nd.attention(query, key, key, padding_mask=padding, causal=True)
        ends = paddle.cumsum(padding, 1).reshape([0, 1, -1, 1]) + 1
        options = {"window": 3, "softcap": 1.5, "sinks": query[0, 0, :, 0], "startend_row_indices": ends}
        output = output + nd.attention(query, key, key, causal=True, **options)
        return output + nd.masked_mean(nd.mask_add(output, output[:, :, :1]), output > 0)


def test_a_saved_model_takes_any_batch_and_lengths(tmp_path):
    specs = [InputSpec([None, None, 4, 8]), InputSpec([None, None, 2, 8]), InputSpec([None, None], "int64")]
    paddle.jit.save(Attends(), str(tmp_path / "model"), input_spec=specs)
    loaded = paddle.jit.load(str(tmp_path / "model"))
    for sizes in ({"queries": 3, "keys": 5}, {"queries": 1, "keys": 9, "batch": 3}):
        query, key, _ = operands(**sizes)
        padding = tensor(normal(*key.shape[:2]) > -0.5, "int64")
        assert_close(loaded(query, key, padding), values(Attends()(query, key, padding)))


@pytest.mark.parametrize("full_graph", [True, False], ids=["ast", "sot"])
def test_to_static_gives_the_eager_gradients(full_graph):
    gradients = []
    for layer in (Attends(), paddle.jit.to_static(Attends(), full_graph=full_graph)):
        query, key, _ = operands(trainable=True)
        layer(query, key, tensor([[0, 0, 0, 1, 1], [1] * 5], "int64")).backward(tensor(normal(*query.shape)))
        gradients.append([query.grad, key.grad])
    for eager, static in zip(*gradients, strict=True):
        assert_close(static, values(eager))


def test_explain_names_the_fused_kernel():
    explanation = nd.explain(nd.attention, *operands(trainable=True), causal=True)
    assert (explanation.op, explanation.backend, explanation.backward_backend) == ("attention", "cpu", "cpu")
    assert not explanation.later_steps


def test_explain_follows_all_three_steps_and_says_why_nothing_is_fused():
    nd.configure(disable=["cpu:attention"])
    explanation = nd.explain(nd.attention, *operands(trainable=True), causal=True)
    steps = [(step.op, step.backend, step.backward_backend) for step in (explanation, *explanation.later_steps)]
    product = ("attention.matmul", "composed", "composed")
    assert steps == [product, ("masked_softmax", "cpu", "cpu"), product, ("attention", None, None)]
    assert "disabled" in dict(explanation.later_steps[-1].candidates)["cpu"]
    assert not nd.stats().calls


@pytest.mark.parametrize(("priority", "steps_serve"), [(100, True), (10, False)])
def test_a_plugins_step_that_outranks_the_fused_kernel_is_still_used(register, priority, steps_serve):
    def product(a, b, transpose_b):
        return paddle.matmul(a, b, transpose_y=transpose_b)

    register(product, "attention.matmul", priority=priority)
    check_attention(causal=True)
    assert (("attention.matmul", "acme") in nd.stats().calls) == steps_serve
    assert (("attention", "cpu") in nd.stats().calls) != steps_serve


@pytest.mark.parametrize("takes_strides", [True, False])
def test_a_cache_is_copied_unless_the_kernel_takes_strides(register, takes_strides):
    addresses = set()

    def forward(query, key, value, scale):
        addresses.add(key.data_ptr())
        return nd.attention(query, key.clone(), value.clone(), scale=scale, return_weights=True)[0]

    register(forward, "attention", features=["grouped_heads", "unequal_lengths", *["strided"] * takes_strides])
    query, key, value = operands(keys=9)
    for _ in range(3):
        nd.attention(query, key[:, :5], value[:, :5])
    assert nd.stats().calls["attention", "acme"] == 3
    assert (key.data_ptr() in addresses) == takes_strides


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"query": paddle.ones([2, 3, 32])}, ValueError, r"query must be \[batch, sequence, heads, dim\]"),
        ({"key": paddle.ones([2, 5, 2, 7])}, ValueError, "key of shape .* must have the batch and dim of query"),
        ({"value": paddle.ones([2, 4, 2, 8])}, ValueError, "value of shape .* must have the batch, keys and heads"),
        ({"query": paddle.ones([2, 3, 3, 8])}, ValueError, "2 heads of key must divide the 3 heads of query"),
        ({"key": None}, TypeError, "key must be a paddle.Tensor"),
        ({"value": paddle.ones([2, 5, 2, 8], "int64")}, TypeError, "value must have one of the dtypes"),
        ({"mask": paddle.ones([2, 5], "int64")}, ValueError, "padding_mask="),
        ({"dropout": 1.5}, ValueError, "dropout must be from 0 to 1"),
        ({"scale": float("inf")}, ValueError, "scale must be finite"),
        ({"window": 0}, ValueError, "window must be at least 1"),
        ({"window": 2.0}, TypeError, "window must be an integer"),
        ({"softcap": -1}, ValueError, "softcap must be positive"),
        ({"sinks": paddle.ones([2])}, ValueError, r"sinks must have shape \[4\]"),
        ({"startend_row_indices": paddle.ones([2, 1, 5, 2])}, TypeError, "startend_row_indices must be int32"),
        ({"startend_row_indices": paddle.ones([2, 1, 5, 1], "int32")}, ValueError, "n is 2 or 4 if causal is False"),
    ],
)
def test_a_bad_argument_is_named(change, error, words):
    with pytest.raises(error, match=words):
        nd.attention(**{**dict(zip(NAMES, operands(), strict=False)), **change})
    assert not nd.stats().fallbacks
