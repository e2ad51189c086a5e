"""A predictor that raises or is wrong gives the right result in the same call, and loses no more than it must."""

import contextlib
import re

import numpy as np
import paddle
import pytest

import normdispatch as nd
from inference.predicting import check, config_of, our_warnings, predict, with_the_faults
from inference.saved_models import MODELS, noise
from normdispatch.inference import inputs, passes
from support.devices import run_on_device
from support.processes import run_python

FAULTY = {
    "upsample": "the oneDNN kernel nearest_interp",
    "tanh": "the pass fc_activation_fuse_pass",
    "pool": "the oneDNN kernel pool2d",
    "heads": "the pass operator_reshape_onednn_fuse_pass",
    "two faults": "the oneDNN kernel nearest_interp and the oneDNN kernel pool2d",
}


def create(path, *suffix):
    return paddle.inference.create_predictor(config_of(path, *suffix))


@with_the_faults
@pytest.mark.parametrize("name", FAULTY)
def test_a_fault_is_cured_by_leaving_out_only_its_cause(saved, name, monkeypatch):
    monkeypatch.setattr(passes, "SUSPECTS", {})
    with pytest.raises(Exception):  # noqa: B017, PT011
        check(name, create(saved / name))
    with nd.enable(), our_warnings() as said:
        predictor = create(saved / name)
        check(name, predictor)
        check(name, predictor, 2 * MODELS[name].x)
    assert [re.search(r"now runs without (.*?)\.( |$)", it)[1] for it in said] == [FAULTY[name]]
    assert [it.op for it in nd.stats().fallbacks] == [f"predictor of {saved / name}.json"]


@pytest.mark.usefixtures("enabled")
@pytest.mark.parametrize("form", ["json", "old IR", "new IR", "memory"])
@pytest.mark.parametrize("name", [*FAULTY, "sound"])
def test_every_form_of_a_model_is_right(saved, saved_in_old_format, name, form):
    config = config_of(saved / name) if form == "json" else config_of(saved_in_old_format / name, ".pdmodel")
    if form == "new IR":
        config.enable_new_ir(), config.enable_new_executor()
    if form == "memory":
        program, weights = ((saved_in_old_format / f"{name}.{it}").read_bytes() for it in ("pdmodel", "pdiparams"))
        config.set_model_buffer(program, len(program), weights, len(weights))
    with our_warnings() as said:
        check(name, paddle.inference.create_predictor(config))
    assert not [it for it in said if "not checked" in it or "without oneDNN" in it or name == "sound"]


@with_the_faults
@pytest.mark.parametrize(("name", "suffix"), [("tanh", ".json"), ("heads", ".json"), ("pool", ".pdmodel")])
def test_the_printed_calls_cure_stock_paddle(saved, saved_in_old_format, name, suffix):
    path = (saved if suffix == ".json" else saved_in_old_format) / name
    with nd.enable(), our_warnings() as said:
        check(name, create(path, suffix))
    config = config_of(path, suffix)
    exec(said[0].partition("These calls do the same: ")[2], {"config": config})
    check(name, paddle.inference.create_predictor(config))


@with_the_faults
def test_a_cure_leaves_other_models_their_kernels(saved, enabled):
    with our_warnings():
        check("pool", create(saved / "pool"))
    nd.configure(verify="off")  # Only oneDNN's kernel gives these values.
    config = config_of(saved / "pool")
    config.set_cpu_math_library_num_threads(1)
    assert predict(paddle.inference.create_predictor(config), MODELS["pool"].x)[0, 0, 1, 1] == 0.25


@pytest.mark.usefixtures("enabled")
@pytest.mark.parametrize("name", ["sound", "deep", "ties", "random", "loop"])
def test_a_sound_model_raises_no_alarm(saved, name, cache):
    predict(create(saved / name), MODELS[name].x)
    assert len(list(cache.iterdir())) == 1


@pytest.mark.usefixtures("enabled")
@pytest.mark.parametrize("name", ["sound", "deep"])
def test_nor_does_the_reduced_precision_that_the_user_chose(saved, name, cache):
    config = config_of(saved / name)
    config.enable_mkldnn_bfloat16()
    predict(paddle.inference.create_predictor(config), MODELS[name].x)
    assert len(list(cache.iterdir())) == 1


def test_a_check_draws_none_of_the_programs_random_numbers(saved):
    def draws():
        paddle.seed(0)
        predictor = create(saved / "random")
        return [predict(predictor, MODELS["random"].x).tolist() for _ in range(2)]

    stock = draws()
    with nd.enable():
        assert draws() == stock


@pytest.mark.usefixtures("enabled")
@pytest.mark.parametrize(
    ("name", "first"),
    [("pool", np.zeros([1, 2, 3, 3], np.float32))]
    + [("tanh", it) for it in (np.zeros([0, 2]), np.full([1, 2], np.nan), np.array([[1e-300, 2e-300]]))],
)
def test_a_warm_up_on_blank_inputs_hides_no_fault(saved, name, first):
    with our_warnings():
        with contextlib.suppress(ValueError, RuntimeError):  # Not every release takes an empty batch.
            predict(predictor := create(saved / name), first)
        check(name, predictor)
        check(name, create(saved / name))


@pytest.mark.usefixtures("enabled")
def test_a_bad_first_input_does_not_prevent_the_cure(saved):
    predictor = create(saved / "upsample")
    for channels in range(3, 14):
        with pytest.raises((ValueError, RuntimeError)):
            predict(predictor, noise(1, channels, 4, 4))
    with our_warnings():
        check("upsample", predictor)


def test_a_size_that_is_given_as_a_float_is_not_nudged():
    given = {"x": inputs.Input(np.ones(5)), "size": inputs.Input(np.array([3.0]))}
    x, size = (it.values for it in inputs.nudged(given, 1e-4, 0).values())
    assert ((x != 1).all(), size.tolist()) == (True, [3])


@pytest.mark.usefixtures("enabled")
def test_a_large_input_is_checked_on_a_part_of_it(saved, trials):
    with our_warnings():
        check("two faults", create(saved / "two faults"), noise(3, 2, 401, 601))
    assert {it["x"].values.shape for _, runs in trials for it in runs} == {(2, 2, 209, 217)}


@pytest.mark.usefixtures("enabled")
def test_a_fixed_size_above_the_bound_is_reported_and_not_remembered(saved, trials, cache, monkeypatch):
    monkeypatch.setattr(inputs, "MOST_VALUES", 100)
    monkeypatch.setattr(inputs, "MOST_VALUES_UNCUT", 10)
    with pytest.warns(nd.DispatchWarning, match="is not checked"):
        predict(create(saved / "random"), MODELS["random"].x)
    assert (trials, cache.exists()) == ([], False)


@pytest.mark.usefixtures("enabled")
def test_a_bad_input_gets_paddles_error_and_is_examined_once(saved, trials):
    check("deep", predictor := create(saved / "deep"))
    trials.clear()
    for _ in range(3):
        with pytest.raises((ValueError, RuntimeError)):
            predict(predictor, noise(2, 5))
    assert len(trials) <= 2
    check("deep", predictor)


@pytest.mark.usefixtures("enabled")
def test_an_error_that_a_new_predictor_lacks_costs_onednn_only_if_it_returns(saved):
    class Spoilt:
        def __init__(self, stock):
            self.get_input_names = stock.get_input_names

        def run(self):
            raise RuntimeError("a stale cache")

    check("sound", predictor := create(saved / "sound"))
    for expected in [], ["raises RuntimeError: a stale cache. It now runs without oneDNN"]:
        predictor._stock = Spoilt(predictor._stock)
        with our_warnings() as said:
            check("sound", predictor)
        assert [re.search("raises.*oneDNN", it)[0] for it in said] == expected


@with_the_faults
@pytest.mark.usefixtures("enabled")
def test_strict_mode_raises_and_names_the_cure(saved):
    nd.configure(strict=True)
    with pytest.raises(nd.KernelError, match=r"wrong values for output 0.*delete_pass\('fc_activation_fuse_pass'\)"):
        predict(create(saved / "tanh"), MODELS["tanh"].x)


CURING = """
    import sys, paddle, normdispatch as nd
    from inference.predicting import check, config_of
    {}
    nd.enable()
    for name in sys.argv[2:]:
        config = config_of(f"{{sys.argv[1]}}/{{name}}")
        {}
        check(name, paddle.inference.create_predictor(config))
"""


@with_the_faults
def test_every_fault_is_cured_without_the_compiled_module(saved):
    program = CURING.format("sys.modules['normdispatch.table._table'] = None", "")
    said = run_python(program, arguments=[saved, *FAULTY]).stderr
    assert said.count("These calls do the same") == len(FAULTY)
    assert "without oneDNN" not in said


@with_the_faults
def test_a_faulty_pass_of_a_plug_in_is_left_out(saved):
    custom = "['matmul_add_act_fuse_pass', 'fc_onednn_enable_pass', 'fc_activation_fuse_pass']"
    # Paddle knows oneDNN's ops only once it has built a predictor for the CPU.
    first = "paddle.inference.create_predictor(config_of(f'{sys.argv[1]}/sound'))"
    program = CURING.format(first, f"config.enable_custom_device('acme'); config.enable_custom_passes({custom})")
    said = run_on_device(program, "acme", "relu:never=none", arguments=[saved, "tanh"]).stderr
    assert "now runs without the custom pass" in said
    assert "config.enable_custom_passes([" in said


def test_we_know_every_pass_that_paddle_runs(saved):
    program = """
        import sys, paddle
        for switch in "disable_mkldnn", "enable_mkldnn", "enable_mkldnn_bfloat16":
            config = paddle.inference.Config(f"{sys.argv[1]}.json", f"{sys.argv[1]}.pdiparams")
            config.enable_mkldnn(), getattr(config, switch)(), config.set_optimization_level(4)
            paddle.inference.create_predictor(config)
    """
    result = run_python(program, arguments=[saved / "sound"])
    ran = set(re.findall(r"Running PIR pass \[(\w+)", result.stdout + result.stderr))
    assert len(ran) > 20
    assert ran - {*passes.FUSING, *passes.GENERAL, *passes.PLACING, *passes.NEEDED} == set()
