"""The doctor says why where it cannot help."""

import json

import pytest

import normdispatch as nd
from support.devices import run_on_device
from support.doctor import PROGRAMS, UNSTRIDED, diagnose, run_doctor

GELU = "gelu:always=off10"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["missing.py"], "there is no script missing.py"),
        (["python", "train.py"], "leave out `python`"),
        (["-m"], "name a script"),
        (["-m", "paddle.distributed.launch", "train.py"], "Run one rank"),
    ],
)
def test_words_that_cannot_run(words, message):
    with pytest.raises(nd.ScriptError, match=message):
        nd.doctor(words)


def test_a_rank_is_told_to_run_alone(monkeypatch):
    monkeypatch.setenv("PADDLE_TRAINERS_NUM", "2")
    with pytest.raises(nd.ScriptError, match="Run one rank"):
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
        pytest.param(
            "import paddle; paddle.distributed.spawn(print, nprocs=2)", "Run one rank", marks=pytest.mark.large
        ),
        (
            "import numpy, paddle; paddle.nn.GELU()(paddle.to_tensor(numpy.random.default_rng().random(99, 'f')))",
            "not repeatable",
        ),
    ],
)
def test_scripts_that_cannot_be_examined(script, source, message):
    result = run_doctor(GELU, script(source))
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.startswith("The script will run many times")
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


@pytest.mark.parametrize(("faults", "layers"), [(GELU, ["Sequential.1"]), ("gelu:never=none", [])])
def test_without_a_black_list_the_first_layer_to_differ_is_named(faults, layers):
    program = """
        import sys, normdispatch as nd
        from normdispatch.diagnostics import cure
        cure.black_list_variable = lambda device: None  # This is so in a CUDA build.
        print(nd.doctor(sys.argv[1]).to_json())
    """
    found = json.loads(run_on_device(program, faults=faults, arguments=[PROGRAMS / "small.py"]).stdout)
    assert [(it["kernel"], it["layer"]) for it in found["faults"]] == [(None, it) for it in layers]
    assert "no black list" in found["notes"][0]
    assert "nd.op" in found["notes"][0]


def test_half_precision_is_compared_layer_by_layer():
    found = diagnose("softmax:always=off10", PROGRAMS / "small.py", "float16")
    assert [(it["kernel"], it["layer"]) for it in found["faults"]] == [(None, "Sequential.3")]
    assert "Run the script in float32" in found["notes"][0]
    assert not found["advice"]["variables"]


def test_half_precision_under_to_static_is_compared_layer_by_layer(script):
    source = """
        import paddle

        class Net(paddle.nn.Layer):
            def __init__(self):
                super().__init__()
                self.softmax = paddle.nn.Softmax()

            def forward(self, x):
                return self.softmax(x.astype("float16"))

        with paddle.no_grad():
            paddle.jit.to_static(Net(), full_graph=True)(paddle.randn([4, 8]))
    """
    found = diagnose("softmax:always=off10", script(source))
    assert [(it["kernel"], it["layer"]) for it in found["faults"]] == [(None, "Net.softmax")]
