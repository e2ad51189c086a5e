"""The doctor names the planted faults, and nothing else, on real plug-in devices."""

import json
from pathlib import Path

import numpy as np
import paddle
import pytest

from inference.predicting import with_the_faults
from support.devices import BROKEN_ACTIVATIONS, BROKEN_MATMUL, run_on_device
from support.doctor import PROGRAMS, SOUND, UNSTRIDED, VIEWS, black_list, diagnose, faults_in, run_doctor, run_once
from support.processes import TESTS, run_python

MODEL = PROGRAMS / "model.py"
BAD_GELU = "gelu:always=off10,tanh:never=none,matmul:never=none,add:never=none"


def test_three_faults_take_three_runs_and_each_gets_a_script_for_the_vendor(tmp_path):
    (folder := tmp_path / "for the vendor").mkdir()
    (folder / "gelu_wrong.py").write_text("the user's own")
    ended = run_doctor(BROKEN_ACTIVATIONS, "--json", "--save", folder, TESTS.parent / "examples/doctor/train.py")
    found = json.loads(ended.stdout)
    assert faults_in(found) == {
        "gelu": ("wrong", "Net.embed.1", "forward"),
        "relu": ("crash", "Net.mix.3", "forward"),
        "tanh_grad": ("wrong", "Net.mix.1", "backward"),
    }
    assert black_list(found) == "gelu,relu,tanh,tanh_grad"
    assert found["advice"]["command"].startswith("NORMDISPATCH_DISABLE=device:paddle.relu normdispatch run ")
    assert (found["schema_version"], found["device"], found["runs"]) == (1, "custom_cpu:0", 3)
    assert ended.stderr.index("Found WRONG gelu") < ended.stderr.index("Run 2")
    assert found["versions"]["paddle"] == paddle.__version__

    gelu, relu, gradient = found["faults"]
    assert gelu["call"]["inputs"] == [{"shape": [32, 64], "dtype": "float32"}]
    assert (gelu["call"]["attributes"], float(gelu["actual"]) / float(gelu["expected"])) == (
        [False],
        pytest.approx(1.1),
    )
    assert [it["line"] for it in found["faults"]] == ["train.py:17", "train.py:17", "train.py:26"]
    assert [it["onset"] for it in found["faults"]] == [None, "from 1,001 elements", None]
    assert (folder / "gelu_wrong.py").read_text() == "the user's own"
    for fault in gelu, relu, gradient:
        script = Path(fault["reproducer"])
        assert "import normdispatch" not in script.read_text()
        assert not fault["has_your_tensors"]
        run_on_device(script, faults=f"{fault['kernel']}:never=none")
    assert run_on_device(Path(gelu["reproducer"]), faults=BROKEN_ACTIVATIONS, check=False).returncode == 1


def test_a_fault_of_one_rank_of_tensor_says_so(script):
    source = "import paddle; x = paddle.ones([2, 2, 3, 3]); (x + x).numpy()"
    (fault,) = diagnose("add:rank4=unallocated", script(source))["faults"]
    assert (fault["kernel"], fault["registered_name"], fault["onset"]) == ("elementwise_add", "add", "only at rank 4")


def test_each_fault_of_a_kernel_is_named_with_its_own_onset_however_late_it_comes(script):
    source = """
        import paddle
        for step in range(40):
            paddle.to_tensor([30.0 if step == 37 else 1.0]).tanh()
        paddle.randn([2, 3]).sigmoid()
        paddle.randn([2, 3, 4]).sigmoid()
        paddle.randn([1, 40, 64]) + paddle.randn([64])
    """
    found = diagnose("tanh:past20=negated,sigmoid:rank2=wrong,sigmoid:rank3=crashes,add:past1000=wrong", script(source))
    assert [(it["registered_name"], it["status"], it["onset"]) for it in found["faults"]] == [
        ("tanh", "wrong", None),
        ("sigmoid", "wrong", "only at rank 2"),
        ("sigmoid", "crash", "only at rank 3"),
        ("add", "wrong", "from 1,024 elements"),
    ]


def test_a_fault_that_made_up_values_do_not_show_gets_the_scripts_own(script, tmp_path):
    source = "import paddle; paddle.to_tensor([30.0, 1.0]).exp().numpy()"
    (fault,) = diagnose("exp:past20=off10", "--save", tmp_path / "saved", script(source))["faults"]
    assert fault["has_your_tensors"]
    assert np.load(Path(fault["reproducer"]).with_suffix(".npz"))["arr_0"].view("float32").tolist() == [30, 1]


def test_half_precision_gets_the_names_of_wrong_and_of_missing_kernels(script):
    source = "import paddle; x = paddle.randn([4, 8]).astype('float16'); paddle.nn.Softmax()(x).cumsum(1).numpy()"
    found = diagnose("softmax:always=off10", script(source))
    assert faults_in(found) == {"softmax": ("wrong", "Softmax", "forward"), "cumsum": ("missing", None, "forward")}
    assert (found["advice"]["variables"], found["advice"]["command"].split()[:2]) == ({}, ["normdispatch", "run"])


def test_each_rank_of_a_launched_job_is_watched(script):
    source = """
        import paddle
        paddle.set_device("custom_cpu")
        layer = paddle.nn.GELU() if paddle.distributed.get_rank() else paddle.nn.Tanh()
        layer(paddle.randn([4, 8]))
    """
    words = "-m", "paddle.distributed.launch", "--host", "127.0.0.1", "--nproc_per_node", 2, "--devices", "0,1"
    found = diagnose("gelu:always=off10,tanh:always=zeros", *words, script(source), PADDLE_XCCL_BACKEND="custom_cpu")
    assert {(it["kernel"], it["rank"]) for it in found["faults"]} == {("tanh", 0), ("gelu", 1)}


def on_a_cpu(*words):
    ended = run_python("from normdispatch.cli import main; exit(main())", arguments=["doctor", "--json", *words])
    return json.loads(ended.stdout)


def test_on_a_cpu_a_missing_kernel_is_named(script, tmp_path):
    source = "import paddle; x = paddle.ones([2, 2], 'float16'); (x @ x).numpy()"
    found = on_a_cpu("--save", tmp_path, script(source))
    assert (found["device"], faults_in(found)) == ("cpu", {"matmul": ("missing", None, "forward")})
    assert any("float32, float64 and integer kernels" in note for note in found["notes"])
    assert "not registered" in run_python(Path(found["faults"][0]["reproducer"]), check=False).stderr


def test_on_a_cpu_a_crash_names_its_kernel(script):
    source = """
        import ctypes, mmap, numpy, paddle
        memory = mmap.mmap(-1, 4096)
        x = paddle.Tensor(numpy.frombuffer(memory, "float32"), place=paddle.CPUPlace(), zero_copy=True)
        ctypes.CDLL(None).mprotect(ctypes.c_void_p(x.data_ptr()), 4096, 0)
        x.sin()
    """
    found = on_a_cpu(script(source))
    assert (faults_in(found), found["advice"]["command"]) == ({"sin": ("crash", None, "forward")}, None)


def test_on_a_cpu_gradients_that_cannot_leave_a_frozen_input_out_are_named(script):
    source = """
        import paddle
        x = paddle.randn([2, 4, 3, 3])
        x.stop_gradient = False
        (paddle.nn.functional.group_norm(x, 2) * paddle.randn(x.shape)).sum().backward()
        paddle.linalg.solve(x[0, 0], paddle.ones([3, 2])).sum().backward()
    """
    found = on_a_cpu(script(source))
    assert {it["kernel"]: it["status"] for it in found["faults"]} == {"group_norm_grad": "wrong", "solve_grad": "crash"}
    assert found["advice"]["command"].startswith("normdispatch run")


@with_the_faults
def test_on_a_cpu_a_predictors_faulty_kernel_is_named(script):
    source = """
        import paddle
        from inference.predicting import check, config_of
        from inference.saved_models import save_all
        save_all(".", ["pool"])
        check("pool", paddle.inference.create_predictor(config_of("pool")))
    """
    assert faults_in(on_a_cpu(script(source))) == {"pool2d": ("wrong", "the predictor", "forward")}


def test_a_wrong_update_keeps_the_users_own_list():
    found = diagnose("sgd:always=off10,gelu:always=wrong", MODEL, "train", CUSTOM_DEVICE_BLACK_LIST="gelu")
    assert faults_in(found) == {"sgd": ("wrong", "SGD", "optimizer")}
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
    assert (found["faults"], found["advice"], found["runs"]) == ([], None, 1)
    moved = {it["kernel"]: it for it in found["on_cpu"]}
    assert "matmul" not in moved
    assert min(moved["matmul_grad"][it] for it in ("calls", "seconds", "bytes_copied")) > 0


@pytest.mark.large
def test_a_small_fault_shows_through_the_same_noise():
    faults = SOUND.replace("softmax:never=none", "softmax:always=off")
    assert black_list(diagnose(faults, PROGRAMS / "noisy.py", **UNSTRIDED)) == "softmax"
