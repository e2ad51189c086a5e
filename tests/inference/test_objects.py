"""What the user holds behaves as Paddle's objects do, also once a cure has replaced the predictor behind them."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import pytest
from paddle import inference
from paddle.inference import create_predictor

import normdispatch as nd
from inference.predicting import assert_right, check, config_of, predict
from inference.saved_models import MODELS, noise

NAME = "two faults"
X = MODELS[NAME].x
pytestmark = pytest.mark.filterwarnings("ignore:.*now runs without:normdispatch.DispatchWarning")


@pytest.fixture
def config(saved, enabled):
    return config_of(saved / NAME)


def test_a_name_that_was_imported_before_is_guarded_until_undo(config, enabled):
    check(NAME, predictor := create_predictor(config))
    enabled.undo()
    assert type(create_predictor(config)) is inference.Predictor
    check(NAME, predictor)


def test_a_config_that_was_made_before_is_guarded(saved, cache):
    from normdispatch.inference import configs

    config = config_of(saved / NAME)
    configs._calls.pop(config, None)
    with nd.enable():
        check(NAME, create_predictor(config))
    assert not cache.exists()


def test_they_pass_for_paddles(config):
    check(NAME, predictor := inference.Predictor(config))
    assert isinstance(predictor, inference.Predictor)
    assert isinstance(predictor.get_input_handle("x"), inference.Tensor)
    assert isinstance(inference.PredictorPool(config, 1), inference.PredictorPool)
    if paddle.__version__ >= "3.3":  # Paddle 3.0 refuses these under its new IR.
        predictor.clear_intermediate_tensor(), predictor.try_shrink_memory()
    check(NAME, predictor)


def test_handles_that_were_taken_before_serve_changing_shapes(config):
    predictor = create_predictor(config)
    given, result = predictor.get_input_handle("x"), predictor.get_output_handle(predictor.get_output_names()[0])
    for x in X, noise(2, 2, 7, 3), X:
        given.reshape(x.shape), given.copy_from_cpu(x)
        assert predictor.run() is None
        assert_right(NAME, result.copy_to_cpu(), x)
        assert (given.shape(), result.type()) == (list(x.shape), inference.DataType.FLOAT32)


def test_run_takes_a_list(config):
    predictor = create_predictor(config)
    for x in X, noise(2, 2, 7, 3):
        (result,) = predictor.run([paddle.to_tensor(x)])
        assert_right(NAME, result.numpy(), x)


def test_shared_memory_stays_shared(config):
    predictor, shared = create_predictor(config), paddle.to_tensor(X)
    predictor.get_input_handle("x").share_external_data(shared)
    predictor.run()
    shared.scale_(3)
    predictor.run()
    assert_right(NAME, predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu(), 3 * X)


def test_a_hook_sees_the_cured_run(config):
    predictor, seen = create_predictor(config), []
    predictor.register_output_hook(lambda op, name, tensor: seen.append(op))
    check(NAME, predictor)
    seen.clear()
    check(NAME, predictor)
    assert any("pool2d" in it for it in seen)


def test_clones_from_before_and_after_share_one_search(config, trials):
    first = create_predictor(config)
    early = first.clone()
    check(NAME, early)
    count = len(trials)
    late = early.clone()
    for predictor in first, late, early:
        predictor.get_input_handle("x").copy_from_cpu(X * (1 + (predictor is first)))
    first.run()
    assert_right(NAME, first.get_output_handle(first.get_output_names()[0]).copy_to_cpu(), 2 * X)
    check(NAME, late)
    assert len(trials) == count


def test_a_pool_serves_threads(config):
    pool = inference.PredictorPool(config, 3)

    def serve(index):
        for seed in range(5):
            check(NAME, pool.retrieve(index), noise(1, 2, 5 + 2 * index, 5, seed=seed))

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(serve, range(3)))
    with pytest.raises(ValueError, match="none at 3"):
        pool.retrieve(3)


@pytest.mark.usefixtures("enabled")
@pytest.mark.parametrize("change", ["deleted", "left behind"])
def test_the_files_may_be_gone_by_the_first_run(saved, tmp_path, monkeypatch, change):
    monkeypatch.chdir(shutil.copytree(saved, tmp_path / "copy"))
    pool = inference.PredictorPool(config_of(NAME), 2)
    monkeypatch.chdir(tmp_path)
    if change == "deleted":
        shutil.rmtree(tmp_path / "copy")
    check(NAME, pool.retrieve(0)), check(NAME, pool.retrieve(1))


@pytest.mark.usefixtures("enabled")
def test_files_that_were_overwritten_are_not_taken_for_the_model(saved, tmp_path):
    folder = shutil.copytree(saved, tmp_path / "copy")
    predictor = create_predictor(config_of(folder / "sound"))
    shutil.copyfile(folder / "pool.json", folder / "sound.json")
    with pytest.warns(nd.DispatchWarning, match="its files have changed"):
        check("sound", predictor)


@pytest.mark.parametrize("content", [None, b"{not a model"])
def test_a_missing_or_damaged_model_gets_paddles_error(tmp_path, content):
    def error():
        with pytest.raises(Exception) as raised:  # noqa: PT011
            predict(create_predictor(config_of(tmp_path / "model")), np.ones(1))
        return raised.type

    if content:
        (tmp_path / "model.json").write_bytes(content)
    stock = error()
    with nd.enable():
        assert error() is stock
