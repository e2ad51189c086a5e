"""The Paddle adapter, on CPU tensors, which the stand-in's cards can reach."""

import emulation
import paddle
import pytest
from emulation import take_launches

import normdispatch as nd
from normdispatch._paddle import devices
from normdispatch.testing import check_backend
from normdispatch_cuda import adapter, plugin
from support.properties import check_properties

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


@pytest.mark.parametrize("op", ["rms_norm", "add_rms_norm", "mask_add", "masked_softmax", "batch_norm"])
def test_the_shared_cases_pass_through_the_dispatcher(op, streams):
    dtypes = ["float32", "float16", "bfloat16"]
    declared = [name for name in nd.testing.case_names(op, dtypes) if "/gate" not in name]
    assert check_backend(BACKEND, device="cpu", op=op, dtype=dtypes) == len(declared)
    assert {launch[1:] for launch in take_launches()} == {(0, 5)}


@pytest.mark.parametrize("op", ["rms_norm", "mask_add", "masked_softmax", "batch_norm"])
def test_drawn_calls(op, streams):
    check_properties(BACKEND, op, examples=20, dtypes=("float32", "float16", "bfloat16"))
    assert take_launches()


@pytest.mark.parametrize(
    "function",
    [
        lambda x, vector: nd.rms_norm(x, vector),
        lambda x, vector: nd.masked_softmax(x, vector[None]),
        lambda x, vector: nd.batch_norm(x, paddle.zeros([8]), paddle.ones([8]), vector, training=True),
    ],
    ids=["rms_norm", "masked_softmax", "batch_norm"],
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


def test_with_a_driver_the_backend_offers_unproven_kernels_for_the_gpu(cuda_build):
    kernels = list(plugin.normdispatch_kernels())
    assert {(kernel.backend, *kernel.devices) for kernel in kernels} == {("cuda", "gpu")}
    assert all("unproven" in kernel.tested_on for kernel in kernels)


@pytest.mark.parametrize(
    ("variable", "value", "reason"),
    [("init_status", 100, "CUDA_ERROR_NO_DEVICE"), ("version", 11080, "the driver only of 11")],
)
def test_a_driver_that_cannot_serve_turns_the_backend_off(variable, value, reason, cuda_build):
    with emulation.setting(variable, value):
        (unavailable,) = plugin.normdispatch_kernels()
    assert reason in unavailable.reason
