import paddle
import pytest

import normdispatch as nd
from models.accuracy import StockRun
from models.comparing import WIDTH, assert_close, random_tensor, rms_norm_calls
from models.core.layers import Model, Norm, output, sample
from models.saving import run_without_normdispatch

both_tracers = pytest.mark.parametrize("full_graph", [True, False], ids=["ast", "sot"])


def dispatched_calls(norm):
    before = rms_norm_calls()
    norm(sample())
    return rms_norm_calls() - before


@both_tracers
def test_to_static_gives_the_stock_values_and_gradients(full_graph):
    def run(model):
        outputs = {}
        for seed in range(2):
            outputs[seed] = model(random_tensor([2, 3, WIDTH], seed=seed))
            outputs[seed].backward(random_tensor([2, 3, WIDTH], seed=9))
        return outputs | {name: parameter.grad for name, parameter in model.named_parameters()}

    model = Model()
    stock = StockRun(model, run)
    nd.patch(model)
    stock.assert_matches(run(paddle.jit.to_static(model, full_graph=full_graph)))


@both_tracers
def test_to_static_of_the_patched_norm_itself(full_graph):
    norm = Norm()
    expected = norm(sample())
    nd.patch(norm)
    assert_close(paddle.jit.to_static(norm, full_graph=full_graph)(sample()), expected)


@both_tracers
def test_a_model_converted_before_patching_keeps_working(full_graph):
    def run(model):
        return {"traced shape": model(sample()), "new shape": model(random_tensor([5, WIDTH]))}

    model = Model()
    stock = StockRun(model, run)
    paddle.jit.to_static(model, full_graph=full_graph)
    model(sample())
    patch = nd.patch(model)
    assert len(patch.patched) == Model.NORMS
    assert "to_static" in patch.notes[0]
    assert dispatched_calls(model.blocks[0][0]) == 1
    stock.assert_matches(run(model))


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
    stock = StockRun(model, output)
    nd.patch(model)
    paddle.jit.save(model, str(tmp_path / "model"), input_spec=[paddle.static.InputSpec([None, None, WIDTH])])
    stock.assert_matches(run_without_normdispatch(tmp_path / "model", sample()))
    assert dispatched_calls(model.blocks[0][0]) == 1
