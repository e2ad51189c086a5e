"""The doctor says why where it cannot help."""

import json

import pytest

import normdispatch as nd
from support.devices import run_on_device
from support.doctor import PROGRAMS, UNSTRIDED, WITHOUT_THE_MODULE, diagnose, run_doctor

GELU = "gelu:always=off10"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["missing.py"], "there is no script missing.py"),
        (["python", "train.py"], "leave out `python`"),
        (["-m"], "name a script"),
    ],
)
def test_words_that_cannot_run(words, message):
    with pytest.raises(nd.ScriptError, match=message):
        nd.doctor(words)


def test_a_doctor_that_was_launched_as_a_rank_says_what_to_do(monkeypatch):
    monkeypatch.setenv("PADDLE_TRAINERS_NUM", "2")
    with pytest.raises(nd.ScriptError, match="around the launcher"):
        nd.doctor(PROGRAMS / "model.py", "train")


@pytest.mark.parametrize("option", [{"steps": 0}, {"steps": 1.5}, {"time_limit": -1}])
def test_bad_options(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        nd.doctor(PROGRAMS / "model.py", **option)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("print(1)", "does not import Paddle"),
        ("import no_such_module", "No module named 'no_such_module'"),
        ("import paddle; paddle.nn.Linear(2, 2)(paddle.ones([3]))", "fails on the CPU too"),
        ("import paddle; paddle.set_device('cpu'); paddle.nn.GELU()(paddle.ones([3]))", "never touches the device"),
        ("import paddle; paddle.ones([3])", "nothing to compare"),
        (
            f"{WITHOUT_THE_MODULE}import numpy, paddle\n"
            "paddle.nn.GELU()(paddle.to_tensor(numpy.random.default_rng().random(99, 'f')))",
            "not repeatable",
        ),
    ],
)
def test_scripts_that_cannot_be_examined(script, source, message):
    result = run_doctor(GELU, script(source))
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.startswith("The script will run several times")
    assert message in result.stderr


@pytest.mark.large
@pytest.mark.parametrize(
    "source",
    [
        "x = paddle.randn([64, 64]); q = paddle.linalg.qr(x)[0]\nwhile True: print((x @ q @ q.T - x).max().item())",
        "import os; assert os.path.isabs(__file__); paddle.ones([1]).numpy()",
        "paddle.ones([1]).numpy()\ntry: open('no cache')\nexcept OSError: paddle.save({}, 'cache')",
    ],
    ids=["an endless loop that prints rounding", "its own path", "a save while it handles an error"],
)
def test_ordinary_scripts_raise_no_alarm(script, source):
    found = diagnose("matmul:never=none", script(f"import paddle\n{source}"), **UNSTRIDED)
    assert found["advice"] is None


@pytest.mark.large
def test_a_shared_activation_does_not_end_the_run(script):
    source = "import paddle; act = paddle.nn.Tanh(); paddle.nn.GELU()(act(act(act(paddle.ones([3])))))"
    assert [it["kernel"] for it in diagnose(GELU, script(source))["faults"]] == ["gelu"]


def test_a_device_without_a_black_list_still_gets_a_kernels_name():
    program = """
        import sys, normdispatch as nd
        from normdispatch.diagnostics import cure
        cure.black_list_variable = lambda device: None  # This is so in a CUDA build.
        print(nd.doctor(sys.argv[1]).to_json())
    """
    found = json.loads(run_on_device(program, faults=GELU, arguments=[PROGRAMS / "small.py"]).stdout)
    assert ([it["kernel"] for it in found["faults"]], found["advice"]["variables"]) == (["gelu"], {})


def test_a_script_that_does_not_repeat_is_examined_too(script):
    source = "import numpy, paddle; paddle.nn.GELU()(paddle.to_tensor(numpy.random.default_rng().random(99, 'f')))"
    found = diagnose(GELU, script(source))
    assert ([it["kernel"] for it in found["faults"]], found["advice"]["variables"]) == (["gelu"], {})


def test_half_precision_under_to_static_gets_a_kernels_name(script):
    source = """
        import paddle

        def softmax(x):
            return paddle.nn.functional.softmax(x.astype("float16"))

        paddle.jit.to_static(softmax, full_graph=True)(paddle.randn([4, 8]))
    """
    assert [it["kernel"] for it in diagnose("softmax:always=off10", script(source))["faults"]] == ["softmax"]


def test_a_folder_that_cannot_be_made_costs_no_run(script):
    with pytest.raises(nd.SettingError, match="cannot save there"):
        nd.doctor(path := script(""), save=path / "below a file")


@pytest.mark.large
def test_a_call_that_is_too_large_to_watch_is_found_by_halving(script):
    source = """
        import paddle
        paddle.nn.LayerNorm(3000)(paddle.ones([3000, 1]) * paddle.randn([3000]))
    """
    found = diagnose("layer_norm:always=off10,layer_norm_grad:never=none", script(source))
    assert [(it["kernel"], it["call"]) for it in found["faults"]] == [("layer_norm", None)]
