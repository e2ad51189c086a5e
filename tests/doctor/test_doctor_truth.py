"""The doctor blames no sound kernel, says what it did not compare, and advises nothing that does harm."""

import textwrap

import pytest

from normdispatch.diagnostics.cure import DeviceKernel, Kernels
from normdispatch.diagnostics.records import OUTPUT, READ, Key, Symptom, first_missing
from normdispatch.diagnostics.run import Run
from normdispatch.diagnostics.search import Search
from support.doctor import PROGRAMS, VIEWS, WITHOUT_THE_MODULE, black_list, diagnose, faults_in, run_doctor, run_once

LAYER_NORM = "layer_norm:never=none,layer_norm_grad:never=none"
THROUGH_A_VIEW = """
    import paddle
    paddle.set_device("custom_cpu")
    x = paddle.randn([2, 3])
    y = x + x
    y[0].add_(y[1])
    t = y.T
    paddle.nn.GELU()(t + t)
"""


def test_a_device_that_saves_other_tensors_for_a_gradient_is_not_blamed_for_it(script):
    source = """
        import paddle
        model = paddle.nn.Sequential(paddle.nn.Linear(8, 32), paddle.nn.LayerNorm(32), paddle.nn.GELU())
        model(paddle.randn([4, 8])).square().mean().backward()
    """
    found = diagnose(f"gelu:always=off10,{LAYER_NORM}", script(source))
    assert (list(faults_in(found)), black_list(found)) == (["gelu"], "gelu")


def test_a_sound_random_kernel_is_named_as_not_compared():
    found = diagnose(f"dropout:never=none,{VIEWS}", PROGRAMS / "small.py")
    assert (found["faults"], found["advice"]) == ([], None)
    assert "The values of random kernels, but for NaN: dropout." in found["notes"]


def test_a_random_kernel_that_gives_nan_is_a_fault_that_no_listing_cures():
    found = diagnose("dropout:always=nan", PROGRAMS / "small.py")
    assert faults_in(found) == {"dropout": ("wrong", "Sequential.2", "forward")}
    assert (found["advice"]["variables"], found["advice"]["uncured"]) == ({}, ["dropout"])
    assert found["advice"]["command"].startswith("normdispatch run")


def test_a_run_tells_of_custom_ops_and_of_an_rnn_with_dropout(script):
    source = """
        import contextlib, paddle
        paddle.nn.LSTM(2, 2, num_layers=2, dropout=0.5)
        with contextlib.suppress(RuntimeError):
            paddle._C_ops._run_custom_op("my_relu", paddle.ones([2]))
    """
    run = run_once(script(source))
    assert (run.failure, list(run.random), list(run.custom_ops)) == (None, ["rnn"], ["my_relu"])


def test_a_write_through_a_view_raises_no_alarm(script):
    found = diagnose(f"add:never=none,{VIEWS}", script(THROUGH_A_VIEW))
    assert (found["faults"], found["advice"]) == ([], None)


def test_beside_such_a_write_the_faulty_kernel_alone_is_listed(script):
    found = diagnose(f"add:never=none,gelu:always=off10,{VIEWS}", script(THROUGH_A_VIEW))
    assert (list(faults_in(found)), black_list(found)) == (["gelu"], "gelu")


def test_a_faulty_kernel_whose_listing_would_lose_that_write_is_not_listed(script):
    found = diagnose(f"add:always=off10,{VIEWS}", script(THROUGH_A_VIEW))
    assert (list(faults_in(found)), found["advice"]["variables"]) == (["elementwise_add"], {})
    assert "gave other results" in found["advice"]["caveats"][0]


@pytest.mark.large
def test_halving_does_not_list_it_either(script):
    found = diagnose(f"add:always=off10,{VIEWS}", script(WITHOUT_THE_MODULE + textwrap.dedent(THROUGH_A_VIEW)))
    assert (faults_in(found), found["advice"]["variables"]) == ({None: ("wrong", "GELU", "forward")}, {})
    assert "elementwise_add in place" in found["advice"]["caveats"][0]


def test_without_the_compiled_module_halving_finds_the_kernels(script):
    source = WITHOUT_THE_MODULE + (PROGRAMS / "small.py").read_text()
    found = diagnose("gelu:always=off10,dropout:always=nan", script(source))
    assert (list(faults_in(found)), black_list(found)) == (["gelu", "dropout"], "gelu")
    assert "recompute" in found["advice"]["caveats"][0]


@pytest.mark.parametrize(
    ("start", "status"), [("", "missing"), pytest.param(WITHOUT_THE_MODULE, "raises", marks=pytest.mark.large)]
)
def test_turning_strides_off_is_no_cure(script, start, status):
    found = diagnose("gelu:never=none", script(f"{start}import paddle; paddle.nn.GELU()(paddle.randn([2, 3]).T)"))
    assert faults_in(found) == {"contiguous": (status, "GELU", "forward")}
    assert (found["advice"]["variables"], found["advice"]["uncured"]) == ({}, ["contiguous"])
    assert "normdispatch run" in str(found["advice"])
    assert "FLAGS_use_stride_kernel" not in str(found["advice"])


def test_a_mistake_of_the_script_that_needs_strides_is_not_blamed_on_them(script):
    source = """
        import paddle
        assert paddle.nn.GELU()(paddle.ones([2, 3])).T.is_contiguous()
    """
    ended = run_doctor(f"gelu:never=none,{VIEWS}", script(source))
    assert (ended.returncode, "fails on the CPU too" in ended.stderr) == (2, True), ended.stdout


def test_results_that_a_script_keeps_among_downloads_hide_no_fault(script, tmp_path):
    source = """
        import pathlib, paddle
        features = pathlib.Path.home() / ".cache/paddle/dataset/features"
        if not features.exists():
            paddle.nn.GELU()(paddle.ones([3]))
            features.parent.mkdir(parents=True, exist_ok=True)
            features.touch()
        paddle.nn.Tanh()(paddle.ones([3]))
    """
    assert list(faults_in(diagnose("gelu:always=off10", script(source), HOME=str(tmp_path)))) == ["gelu"]


class Planned:
    """A script that fails in the runs that `fails` chooses, by their number and their list."""

    def __init__(self, fails):
        self.fails, self.runs = fails, 0

    def run(self, purpose, listed):
        self.runs += 1
        return Run(trouble=Symptom("raises", None, "forward", ""), has_failed=self.fails(self.runs, listed))


@pytest.mark.parametrize(
    ("fails", "cure"),
    [
        (lambda number, listed: "b" not in listed, ["b"]),
        (lambda number, listed: number == 1, None),
        (lambda number, listed: "a" not in listed or number > 4, None),
    ],
    ids=["always", "once", "from some run on"],
)
def test_only_a_fault_and_a_cure_that_repeat_are_believed(fails, cure):
    kernels = Kernels("npu", [DeviceKernel(name, name, True) for name in "abcd"])
    assert Search(Planned(fails), kernels, "abcd", [], lambda run: run.failure).cure([]) == cure


def test_a_run_that_skips_its_reads_differs_unless_it_ends_alike():
    progress, result = Key("train.py:1", READ, ""), Key("train.py:2", READ, "")
    reference = dict.fromkeys([Key("Net", OUTPUT, ""), progress, result])
    assert first_missing({key: None for key in reference if key != progress}, reference) is None
    assert first_missing({key: None for key in reference if key != result}, reference).layer == "train.py:2"
