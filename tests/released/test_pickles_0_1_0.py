import paddle

import normdispatch as nd
from models.accuracy import run_in_float64
from models.language_models import calls_of
from normdispatch.models.libraries import ROWS
from released import user_layers
from released.stored import FILES, SHAPES, assert_gives_the_stored_result, load_pickle, train_then_evaluate


def assert_runs_as_stored(name, model):
    assert_gives_the_stored_result(f"0.1.0/{name}", train_then_evaluate(model, SHAPES[name]))


def test_a_batch_norm_net_is_still_patched_and_converted():
    model = load_pickle("0.1.0/batch_norm_net")
    # Seven batch norms over a small batch magnify float32 rounding, and the stored stock run is another machine's.
    result = run_in_float64(model, lambda wide: train_then_evaluate(wide, SHAPES["batch_norm_net"]))
    assert_gives_the_stored_result("0.1.0/batch_norm_net", result)
    assert calls_of("batch_norm.training") + calls_of("batch_norm.normalise") == 2 * len(model)
    patch = nd.patch(model)
    assert [(layer.description, layer.already_patched) for layer in patch.patched] == [
        *[("nd.batch_norm", True)] * 3,
        ("nd.sync_batch_norm", True),
    ]
    patch.undo()
    assert type(model[2]) is user_layers.BatchNormWithTanh
    assert type(model[4]) is nd.nn.SyncBatchNorm


def test_registered_norms_are_still_patched_without_a_new_registration():
    model = load_pickle("0.1.0/registered_norms")
    assert_runs_as_stored("registered_norms", model)
    assert calls_of("rms_norm") == 2 * len(model)


def test_our_layers_load():
    model = load_pickle("0.1.0/our_layers")
    assert [type(layer) for layer in model] == [nd.nn.RMSNorm, nd.nn.BatchNorm, nd.nn.SyncBatchNorm]
    assert_runs_as_stored("our_layers", model)


def test_the_state_dicts_of_our_layers_load():
    model = paddle.nn.Sequential(
        nd.nn.RMSNorm(8, 0.01, bias_attr=True, weight_offset=1.0),
        nd.nn.BatchNorm(8, momentum=0.5),
        nd.nn.SyncBatchNorm(8, epsilon=0.1),
    )
    for layer in model:
        assert layer.set_state_dict(paddle.load(str(FILES / f"0.1.0/{type(layer).__name__}.pdparams"))) == ([], [])
    assert_runs_as_stored("our_layers", model)


def test_each_stored_row_of_a_table_becomes_todays():
    """The tests of each library compare today's rows with its stock classes."""
    for name, stored in load_pickle("0.1.0/table_rows").items():
        module, _, short = name.rpartition(".")
        expected = "library" if name in ROWS else "attention"
        assert stored.recipe_for(type(short, (), {"__module__": module})) == (expected, {})
        assert name in ROWS or name.endswith("Attention")
    assert [it.recipe_for(paddle.nn.Layer) for it in load_pickle("0.1.0/registry_rows")] == [("attention", {})] * 2
