"""driver.py and NVIDIA's bindings, against the stand-in. Nothing here has Paddle."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda.bindings import driver as cuda
from emulation import WITHOUT_PADDLE, CheckedGpu, setting, take_events, take_launches
from launcher_cases import SHARED_CASES, case_name, run_case

from normdispatch_cuda import catalogue, compiler, driver, rms_norm
from normdispatch_cuda.launch import CudaError, Geometry, bind

pytestmark = WITHOUT_PADDLE

CASES = {case_name(case): case for case in SHARED_CASES}
CALL = rms_norm.RmsNorm(1, 2, "float32", "float32")


def normalise(launch, memory, stream=0, values=(3, 4)):
    x, y = memory.upload(np.float32(values)), memory.empty(8)
    launch(stream, x.address, 0, 0, 0, y.address, 0)
    actual = np.frombuffer(memory.download(y), np.float32)
    np.testing.assert_allclose(actual, values / np.sqrt(np.mean(np.square(values)) + 1e-6), rtol=2e-6)


def current_context():
    return int(cuda.cuCtxGetCurrent()[1])


@pytest.fixture
def card_0_is_current(large_card):
    context = cuda.cuDevicePrimaryCtxRetain(0)[1]
    cuda.cuCtxPushCurrent(context)
    yield int(context)
    cuda.cuCtxPopCurrent()


def test_the_launcher_loads_no_paddle(memory, large_card):
    run_case(CASES["batch_norm/37x5-float16"], memory, large_card)
    assert take_launches()
    assert "paddle" not in sys.modules


def test_a_card_is_described(large_card, small_card):
    assert [(card.multiprocessors, card.architecture) for card in (large_card, small_card)] == [(132, 90), (1, 80)]
    with setting("version", 12040):
        assert driver.driver_version() == (12, 4)
    with pytest.raises(CudaError, match="could not find GPU 2: CUDA_ERROR_INVALID_DEVICE"):
        driver.open_gpu(2)


@pytest.mark.parametrize("index", [0, 1])
def test_a_launch_goes_to_its_own_card_and_leaves_the_current_one(index, memory, card_0_is_current):
    """https://github.com/NVIDIA/apex/issues/1736"""
    stream = 0x7F12_3456_789A
    normalise(rms_norm.plan_forward(CheckedGpu(index), CALL), memory, stream)
    assert take_events() == [
        ("load", "ptx", str(index)),
        ("launch", "rms_norm_forward_float32", str(index), str(stream)),
    ]
    assert current_context() == card_0_is_current


def test_a_thread_without_a_context_is_left_without(memory, large_card):
    normalise(rms_norm.plan_forward(large_card, CALL), memory)
    assert current_context() == 0


def test_a_failed_launch_raises_and_leaves_the_current_card(memory, small_card, card_0_is_current):
    launch = rms_norm.plan_forward(small_card, CALL)
    with setting("launch_status", 701), pytest.raises(CudaError, match=r"launch rms_norm_forward: .*OUT_OF_RESOURCES"):
        normalise(launch, memory)
    assert current_context() == card_0_is_current
    normalise(launch, memory)


def test_a_grid_beyond_the_limit_is_refused_when_planned(large_card):
    with pytest.raises(CudaError, match="would need 2147483648 blocks"):
        rms_norm.plan_forward(large_card, rms_norm.RmsNorm(2**31, 4096, "float32", "float32"))


def test_a_kernel_is_loaded_once_and_even_during_a_capture(memory):
    card, exchange = CheckedGpu(0), cuda.cuThreadExchangeStreamCaptureMode
    mode = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
    before = exchange(mode)[1]
    with setting("is_capturing", 1):
        for _ in range(2):
            normalise(rms_norm.plan_forward(card, CALL), memory)
    assert exchange(before)[1] == mode
    assert [event[0] for event in take_events()] == ["load", "launch", "launch"]


def test_threads_keep_their_own_parameters_and_streams(memory):
    cards = [CheckedGpu(0), CheckedGpu(1)]

    def work(stream):
        launch = rms_norm.plan_forward(cards[stream % 2], CALL)
        for step in range(50):
            normalise(launch, memory, stream, (stream + 1, step))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert sorted(take_launches()) == sorted([("rms_norm_forward_float32", i % 2, i) for i in range(4)] * 50)


@pytest.mark.parametrize(("architecture", "kind"), [(90, "cubin"), (990, "ptx")])
def test_what_nvrtc_compiles_is_loaded(architecture, kind, memory, monkeypatch):
    monkeypatch.setattr(driver, "compile_kernel", compiler.compile_kernel)
    card = CheckedGpu(0)
    card.architecture = architecture
    normalise(rms_norm.plan_forward(card, CALL), memory)
    assert take_events()[0] == ("load", kind, "0")


@pytest.mark.parametrize("geometry", [Geometry(1, 512, 2), Geometry(0, 32, 1), Geometry(2**31, 32, 1)])
def test_the_stand_in_rejects_a_bad_geometry(geometry, large_card):
    launch = large_card.prepare(catalogue.SUM_PARTS, "float32", geometry, 2, bytes(56))
    with pytest.raises(CudaError, match="CUDA_ERROR_INVALID_VALUE"):
        launch(0, 0, 0)


def test_the_stand_in_rejects_the_wrong_context_and_none(large_card, small_card):
    def status(card):
        function = card._function(catalogue.SUM_PARTS, "float32")
        return cuda.cuLaunchKernel(function, 1, 1, 1, 32, 1, 1, 0, 0, 0, 0)[0].name

    assert status(large_card) == "CUDA_ERROR_INVALID_CONTEXT"
    with small_card._current():
        assert status(large_card) == "CUDA_ERROR_INVALID_HANDLE"


def test_parameters_of_the_wrong_size_and_a_wait_would_be_noticed(large_card):
    with pytest.raises(AssertionError, match="SumParts has 72 bytes, and the launcher packed 64"):
        bind(large_card, catalogue.SUM_PARTS, "float32", Geometry(1, 32, 1), [None, None], [1] * 4)
    cuda.cuStreamSynchronize(0)
    with pytest.raises(AssertionError, match="synchronise"):
        take_launches()
