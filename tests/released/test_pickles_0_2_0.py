from functools import partial

import paddle
import pytest

import normdispatch as nd
from released import user_layers_0_2_0 as user_layers
from released.patched import Case, assert_runs_as_stored, assert_still_patched, calls_by_op, in_dtypes, on_wave
from released.stored import FILES, load_json, load_pickle, train_then_evaluate, wave

LAYER_NORM, GROUP_NORM, RMS_NORM, FUSED = ({op: 1} for op in ("layer_norm", "group_norm", "rms_norm", "attention"))
GUARDED = {"attention.matmul": 2}


def batch_norm(*shape, **options):
    return Case(partial(train_then_evaluate, shape=shape), {"batch_norm": 2}, **options)


def attend(layer, **options):
    return layer(*(wave(1, 2, 3, 4, phase=phase) for phase in range(3)), wave(1, 1, 3, 3), **options)


OUR_LAYERS = {
    "LayerNorm": Case(on_wave(3, 2, 4), LAYER_NORM),
    "GroupNorm": Case(on_wave(2, 3, 4), GROUP_NORM),
    "InstanceNorm": Case(on_wave(2, 4, 4), GROUP_NORM),
    "RMSNorm": Case(on_wave(3, 8), RMS_NORM),
    "BatchNorm": batch_norm(6, 3),
    "SyncBatchNorm": batch_norm(6, 3),
}
NEW_LAYERS = {
    "LayerNorm": lambda: nd.nn.LayerNorm([2, 4], 0.001),
    "GroupNorm": lambda: nd.nn.GroupNorm(2, 4, 0.01, data_format="NLC", activation="silu"),
    "InstanceNorm": lambda: nd.nn.InstanceNorm(4, 0.01),
}
CONVERTED = {"subclass": batch_norm(2, 3, 2, 2), "subclass_of_ours": batch_norm(6, 3), "legacy": batch_norm(2, 3, 2, 2)}
PATCHED = {
    "paddle_norms": {
        "LayerNorm": Case(on_wave(3, 8), LAYER_NORM),
        "LayerNorm_over_two_axes": Case(on_wave(3, 2, 4), LAYER_NORM),
        "GroupNorm": Case(on_wave(2, 4, 2, 2), GROUP_NORM),
        "InstanceNorm1D": Case(on_wave(2, 3, 4), GROUP_NORM),
        "InstanceNorm2D": Case(on_wave(2, 3, 2, 2), GROUP_NORM),
        "InstanceNorm3D": Case(on_wave(2, 3, 1, 2, 2), GROUP_NORM),
        "BatchNorm1D": batch_norm(6, 3),
        "BatchNorm2D": batch_norm(2, 3, 2, 2),
        "BatchNorm3D": batch_norm(2, 3, 1, 2, 2),
        "BatchNorm": batch_norm(2, 3, 2, 2),
        "SyncBatchNorm": batch_norm(2, 3, 2, 2, stock_runs=False),
    },
    "user_norms": {
        **dict.fromkeys(["RMSNormOnce", "RMSNormToInput", "RMSNormToWeight"], Case(on_wave(3, 8), RMS_NORM)),
        **dict.fromkeys(["LayerNormOnce", "LayerNormToInput", "LayerNormToWeight"], Case(on_wave(3, 8), LAYER_NORM)),
        **dict.fromkeys(["DoubledRegisteredNorm", "DoubledLayerNorm"], Case(on_wave(3, 8), LAYER_NORM)),
        "WeightlessRMSNorm": Case(on_wave(3, 8), RMS_NORM),
        "BatchNormWithTanh": batch_norm(2, 3, 2, 2),
    },
    "inline_attention": {
        **dict.fromkeys(
            ["Operators", "Matmul", "Einsum", "Bmm", "Helpers", "CallsSuper", "Inherits"], Case(attend, FUSED)
        ),
        **dict.fromkeys(["ScaledDotProduct", "Flash", "FlashMask"], Case(attend, FUSED, stock_runs=False)),
        **dict.fromkeys(["OverQueries", "WithoutSoftmax", "HooksWeights"], Case(attend, GUARDED)),
        "DropsWeights": Case(lambda layer: attend(layer)[0], FUSED),
        "MultiHeadAttention": Case(on_wave(1, 3, 8), FUSED, is_model=True),
    },
}


@pytest.mark.parametrize(("file", "name"), [(file, name) for file, cases in PATCHED.items() for name in cases])
def test_a_layer_is_still_patched(file, name):
    assert_still_patched(f"0.2.0/{file}", name, load_pickle(f"0.2.0/{file}")[name], PATCHED[file][name])


@pytest.mark.parametrize("kind", ["RMSNorm", "LayerNorm"])
@pytest.mark.parametrize(
    ("rounding", "expected"),
    [
        ("Once", [paddle.float16, paddle.float32]),
        ("ToInput", [paddle.float32, paddle.float32]),
        ("ToWeight", [paddle.float32, paddle.float16]),
    ],
)
def test_a_registered_norm_keeps_its_rounding(kind, rounding, expected):
    layer = load_pickle("0.2.0/user_norms")[kind + rounding]
    assert [in_dtypes(layer, "float16", "float32").dtype, in_dtypes(layer, "float32", "float16").dtype] == expected


def test_undo_gives_back_the_users_own_class():
    for name, layer in load_pickle("0.2.0/inline_attention").items():
        nd.patch(layer).undo()
        assert type(layer) is getattr(user_layers, name, paddle.nn.MultiHeadAttention)


def test_a_parent_still_gets_the_weights_that_it_is_asked_for():
    output, weights = attend(load_pickle("0.2.0/inline_attention")["DropsWeights"], output_attentions=True)
    assert calls_by_op() == GUARDED
    assert (output.shape, weights.shape) == ([1, 2, 3, 4], [1, 2, 3, 3])


@pytest.mark.parametrize("name", CONVERTED)
def test_a_converted_batch_norm_stays_converted_through_undo(name):
    layer = load_pickle("0.2.0/converted_norms")[name]
    nd.patch(layer).undo()
    assert_runs_as_stored(layer, CONVERTED[name], load_json("0.2.0/converted_norms_results")[name])


@pytest.mark.parametrize("name", OUR_LAYERS)
def test_our_layer_loads(name):
    layer = load_pickle("0.2.0/our_layers")[name]
    assert type(layer) is getattr(nd.nn, name)
    assert_runs_as_stored(layer, OUR_LAYERS[name], load_json("0.2.0/our_layers_results")[name])


@pytest.mark.parametrize("name", NEW_LAYERS)
def test_the_state_dict_of_our_layer_loads(name):
    layer = NEW_LAYERS[name]()
    assert layer.set_state_dict(paddle.load(str(FILES / f"0.2.0/{name}.pdparams"))) == ([], [])
    assert_runs_as_stored(layer, OUR_LAYERS[name], load_json("0.2.0/our_layers_results")[name])
