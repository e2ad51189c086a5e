import copy

import paddle
import pytest

import normdispatch as nd
from models.comparing import WIDTH, assert_close, random_tensor, rms_norm_calls
from models.core.layers import Model, Norm, sample
from models.saving import run_without_normdispatch

both_tracers = pytest.mark.parametrize("full_graph", [True, False], ids=["ast", "sot"])


def dispatched_calls(norm):
    before = rms_norm_calls()
    norm(sample())
    return rms_norm_calls() - before


@both_tracers
def test_to_static_gives_the_stock_values_and_gradients(full_graph):
    stock = Model()
    model = copy.deepcopy(stock)
    nd.patch(model)
    paddle.jit.to_static(model, full_graph=full_graph)
    for seed in range(2):
        x, grad = random_tensor([2, 3, WIDTH], seed=seed), random_tensor([2, 3, WIDTH], seed=9)
        actual, expected = model(x), stock(x)
        assert_close(actual, expected)
        actual.backward(grad)
        expected.backward(grad)
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad)


@both_tracers
def test_to_static_of_the_patched_norm_itself(full_graph):
    norm = Norm()
    expected = norm(sample())
    nd.patch(norm)
    assert_close(paddle.jit.to_static(norm, full_graph=full_graph)(sample()), expected)


@both_tracers
def test_a_model_converted_before_patching_keeps_working(full_graph):
    stock = Model()
    model = paddle.jit.to_static(copy.deepcopy(stock), full_graph=full_graph)
    model(sample())
    patch = nd.patch(model)
    assert len(patch.patched) == Model.NORMS
    assert "to_static" in patch.notes[0]
    assert dispatched_calls(model.blocks[0][0]) == 1
    for x in (sample(), random_tensor([5, WIDTH])):
        assert_close(model(x), stock(x))


def test_a_norm_that_was_itself_converted_is_skipped():
    patch = nd.patch(paddle.jit.to_static(Norm(), full_graph=True))
    assert patch.patched == ()
    assert "patch before converting" in patch.skipped[0].reason


def test_a_norm_that_was_rolled_back_is_patched():
    norm = paddle.jit.to_static(Norm(), full_graph=True)
    norm(sample())
    norm.forward.rollback()
    nd.patch(norm)
    assert dispatched_calls(norm) == 1


def test_undo_after_tracing_restores_the_stock_code():
    model = Model()
    patch = nd.patch(model)
    paddle.jit.to_static(model, full_graph=True)(sample())
    patch.undo()
    assert dispatched_calls(model.blocks[0][0]) == 0


def test_a_saved_model_runs_without_normdispatch(tmp_path):
    model = Model()
    expected = model(sample())
    nd.patch(model)
    paddle.jit.save(model, str(tmp_path / "model"), input_spec=[paddle.static.InputSpec([None, None, WIDTH])])
    assert_close(run_without_normdispatch(tmp_path / "model", sample()), expected)
    assert dispatched_calls(model.blocks[0][0]) == 1
