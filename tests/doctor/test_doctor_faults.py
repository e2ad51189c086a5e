"""The doctor names the planted faults, and nothing else, on real plug-in devices."""

import pytest

from support.devices import BROKEN_ACTIVATIONS, BROKEN_MATMUL, run_on_device
from support.doctor import PROGRAMS, SOUND, UNSTRIDED, VIEWS, black_list, diagnose, faults_in, run_doctor, run_once
from support.processes import TESTS, run_python

MODEL = PROGRAMS / "model.py"
BAD_GELU = "gelu:always=off10,tanh:never=none,matmul:never=none,add:never=none"


def test_three_faults_of_which_one_hides_the_others():
    found = diagnose(BROKEN_ACTIVATIONS, TESTS.parent / "examples/doctor/train.py")
    assert faults_in(found) == {
        "gelu": ("wrong", "Net.embed.1", "forward"),
        "relu": ("crash", "Net.mix.3", "forward"),
        "tanh_grad": ("wrong", "Net.mix.1", "backward"),
    }
    assert black_list(found) == "gelu,relu,tanh,tanh_grad"
    assert (found["schema_version"], found["device"]) == (1, "custom_cpu:0")
    assert found["runs"] <= 30


def test_a_wrong_update_keeps_the_users_own_list():
    found = diagnose("sgd:always=off10,gelu:always=wrong", MODEL, "train", CUSTOM_DEVICE_BLACK_LIST="gelu")
    assert faults_in(found) == {"sgd": ("wrong", "Sequential.0", "optimizer")}
    assert black_list(found) == "gelu,sgd"


def test_a_hang():
    found = diagnose("gelu:always=hangs", "--time-limit", 1, MODEL, "infer")
    assert faults_in(found) == {"gelu": ("hang", "Sequential.3", "forward")}


@pytest.mark.large
def test_an_exception_and_an_unallocated_result_in_a_module():
    words = "--markdown", "--device", " Custom_CPU ", "-m", "doctor.programs.model", "infer"
    printed = run_doctor("tanh:always=raises,gelu:always=unallocated", *words).stdout
    assert "RAISES tanh" in printed
    assert "UNALLOCATED gelu" in printed
    assert "export CUSTOM_DEVICE_BLACK_LIST=gelu,tanh\n" in printed


def test_asking_for_the_place_of_an_unallocated_tensor(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("import paddle; x = paddle.ones([2]).get_tensor(); x._clear(); x._place()")
    failure = run_once(script).failure
    assert "not initialized yet" in failure.detail
    assert failure.status == "unallocated"


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    prefix = tmp_path_factory.mktemp("exported") / "model"
    run_python(MODEL, arguments=["export", prefix])
    return prefix


def test_an_exported_model_blames_the_faulty_op_and_not_those_before_it(exported):
    found = diagnose(BAD_GELU, PROGRAMS / "predict.py", exported, "custom_cpu")
    assert faults_in(found) == {"gelu": ("wrong", "the predictor", "forward")}


@pytest.mark.large
def test_a_predictor_on_the_cpu_never_touches_the_device(exported):
    assert "never touches the device" in run_doctor(BAD_GELU, PROGRAMS / "predict.py", exported, "cpu").stderr


@pytest.mark.large
@pytest.mark.parametrize(
    "words", [[MODEL, "sot"], [MODEL, "ast"], [PROGRAMS / "execute.py"]], ids=["sot", "ast", "executor"]
)
def test_static_programs(words):
    assert black_list(diagnose(BAD_GELU, *words)) == "gelu"


@pytest.mark.large
def test_the_export_line_cures_attention_on_a_device_like_custom_cpu():
    faults = f"{BROKEN_MATMUL},{VIEWS}"
    found = diagnose(faults, PROGRAMS / "noisy.py")
    assert black_list(found) == "matmul_v2"
    assert run_on_device(PROGRAMS / "noisy.py", faults=faults, check=False).returncode
    run_on_device(PROGRAMS / "noisy.py", faults=faults, **found["advice"]["variables"])


@pytest.mark.large
def test_a_list_that_the_script_sets_is_kept(tmp_path):
    script = tmp_path / "own.py"
    script.write_text(f'import os\nos.environ["CUSTOM_DEVICE_BLACK_LIST"] = "tanh"\n{MODEL.read_text()}')
    found = diagnose("tanh:always=wrong,gelu:always=wrong", script, "infer")
    assert (list(faults_in(found)), black_list(found)) == (["gelu"], "tanh,gelu")
    assert "override an export" in found["notes"][-1]


def test_a_sound_device_gets_no_advice():
    found = diagnose(SOUND, PROGRAMS / "noisy.py", **UNSTRIDED)
    assert (found["faults"], found["advice"]) == ([], None)


@pytest.mark.large
def test_a_small_fault_shows_through_the_same_noise():
    faults = SOUND.replace("softmax:never=none", "softmax:always=off")
    assert black_list(diagnose(faults, PROGRAMS / "noisy.py", **UNSTRIDED)) == "softmax"
