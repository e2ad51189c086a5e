"""The Paddle adapter, on CPU tensors, which the stand-in's cards can reach."""

import ctypes

import emulation
import paddle
import pytest
from emulation import WITH_PADDLE, take_launches

import normdispatch as nd
from normdispatch._paddle import devices
from normdispatch.testing import check_backend
from normdispatch_cuda import adapter, catalogue, compiler, plugin, releases
from normdispatch_cuda.launch import DTYPES
from support.large_means import check_large_means
from support.properties import check_properties

pytestmark = WITH_PADDLE

BACKEND = "emulated"


@pytest.fixture
def streams(monkeypatch):
    """Paddle's current stream for each card, which a test may change."""
    current = {0: 5}
    read_stream = devices.stream_reader
    monkeypatch.setattr(devices, "stream_reader", lambda device, card: read_stream("gpu", card))
    monkeypatch.setattr(devices.core, "_get_current_stream", lambda card: Stream(current[card]))
    kernels = [nd.register(kernel) for kernel in adapter.kernels(BACKEND, "cpu")]
    yield current
    for kernel in kernels:
        nd.unregister(kernel)


class Stream:
    def __init__(self, handle):
        self.cuda_stream = handle


def test_the_check_passes_and_launches_every_kernel(streams):
    ops = ["rms_norm", "add_rms_norm", "layer_norm", "add_layer_norm", "mask_add", "masked_softmax", "batch_norm"]
    declared = [name for name in nd.testing.case_names(ops, DTYPES) if "/gate" not in name]
    assert check_backend(BACKEND, device="cpu") == len(declared)
    assert set(take_launches()) == {(catalogue.entry_name(*instance), 0, 5) for instance in catalogue.INSTANCES}


def test_a_gate_is_refused(streams):
    x = paddle.ones([2, 8])
    assert "gate" in dict(nd.explain(nd.rms_norm, x, gate=x).candidates)[BACKEND]


def test_layer_norm_keeps_a_small_spread_under_a_large_mean(streams):
    with nd.use_backends(BACKEND):
        check_large_means()
    assert {launch[0] for launch in take_launches()} == {"layer_norm_forward_float32", "layer_norm_backward_float32"}


@pytest.mark.parametrize("op", ["rms_norm", "layer_norm", "mask_add", "masked_softmax", "batch_norm"])
def test_drawn_calls(op, streams):
    check_properties(BACKEND, op, examples=20, dtypes=("float32", "float16", "bfloat16"))
    assert take_launches()


@pytest.mark.parametrize(
    "function",
    [
        lambda x, vector: nd.rms_norm(x, vector),
        lambda x, vector: nd.layer_norm(x, vector, vector),
        lambda x, vector: nd.masked_softmax(x, vector[None]),
        lambda x, vector: nd.batch_norm(x, paddle.zeros([8]), paddle.ones([8]), vector, training=True),
    ],
    ids=["rms_norm", "layer_norm", "masked_softmax", "batch_norm"],
)
def test_the_stream_is_asked_at_every_launch(function, streams):
    x, vector = paddle.randn([4, 8]), paddle.ones([8])
    x.stop_gradient = vector.stop_gradient = False
    for stream in (10, 20, 30):
        streams[0] = stream
        with nd.use_backends(BACKEND, "composed"):
            y = function(x, vector)
        assert {launch[2] for launch in take_launches()} == {stream}
        streams[0] += 1
        y.backward(paddle.ones_like(y))
        assert {launch[2] for launch in take_launches()} == {stream + 1}


def test_a_failed_launch_falls_back(streams):
    x = paddle.to_tensor([[3.0, 4.0, 0.0, 0.0]])
    warns = pytest.warns(nd.DispatchWarning, match="CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES")
    with emulation.setting("launch_status", 701), nd.use_backends(BACKEND, "composed"), warns:
        y = nd.rms_norm(x, epsilon=0.0)
    assert y.tolist() == [pytest.approx([1.2, 1.6, 0, 0])]


@pytest.mark.parametrize(
    ("shape", "mask_shape", "dtype", "reason"),
    [([2, 3], [2, 3], "float64", "float64"), ([2] * 8, [2, 1] * 4, "float32", "broadcasting")],
)
def test_what_the_kernels_cannot_do_is_refused(shape, mask_shape, dtype, reason, streams):
    explanation = nd.explain(nd.mask_add, paddle.zeros(shape), paddle.zeros(mask_shape, dtype))
    assert reason in dict(explanation.candidates)[BACKEND]


@pytest.fixture
def cuda_build(monkeypatch):
    monkeypatch.setattr(paddle, "is_compiled_with_cuda", lambda: True)
    monkeypatch.setattr(paddle.version, "cuda", lambda: "11.8")


def test_with_a_driver_the_backend_offers_unproven_kernels_for_the_gpu(cuda_build):
    kernels = list(plugin.normdispatch_kernels())
    assert {(kernel.backend, *kernel.devices) for kernel in kernels} == {("cuda", "gpu")}
    assert all("unproven" in kernel.tested_on for kernel in kernels)


@pytest.mark.parametrize(
    ("variable", "value", "reason"),
    [("init_status", 100, "CUDA_ERROR_NO_DEVICE"), ("version", 11080, "this one is for 11; update the driver")],
)
def test_a_driver_that_cannot_serve_turns_the_backend_off(variable, value, reason, cuda_build):
    with emulation.setting(variable, value):
        (unavailable,) = plugin.normdispatch_kernels()
    assert reason in unavailable.reason


@pytest.mark.parametrize(("cuda", "package"), [("11.8", "nvrtc-cu12"), ("12.6", "nvrtc-cu12"), ("13.0", "nvrtc>=13")])
def test_the_advice_for_a_missing_nvrtc_follows_paddles_cuda(cuda, package, cuda_build, monkeypatch):
    monkeypatch.setattr(paddle.version, "cuda", lambda: cuda)
    monkeypatch.setattr(releases, "preload", lambda release: ctypes.CDLL(f"absent-{release.major}.so"))
    (unavailable,) = plugin.normdispatch_kernels()
    assert package in unavailable.reason
    assert f"absent-{13 if cuda == '13.0' else 12}.so" in unavailable.reason


def test_an_nvrtc_that_is_newer_than_the_driver_turns_the_backend_off(cuda_build, monkeypatch):
    monkeypatch.setattr(compiler, "version", lambda: (13, 0))
    with emulation.setting("version", 12060):
        (unavailable,) = plugin.normdispatch_kernels()
    assert f"the driver only of 12; {releases.CUDA_12.advice}" in unavailable.reason
