"""What a GPU does and a plug-in device does not: late streams, graph capture and pinned memory."""

import contextlib
import ctypes
import types
import weakref
from unittest import mock

import numpy as np
import paddle
import pytest
from paddle.base import core

import normdispatch as nd
from normdispatch._paddle import devices, tensors
from normdispatch.ops.batch_norm.sync import Channel, Header, Phase
from support.devices import device_environment
from support.on_device import backends, card
from support.own_process import own_process
from support.rms_norm import X
from support.tensors import normal, tensor, values

on_a_device = own_process(lambda _: device_environment("acme"))
queued = []


def synchronize():
    while queued:
        queued.pop(0)()


@pytest.fixture(autouse=True)
def strict():
    nd.configure(strict=True)


@pytest.fixture
def gpu(monkeypatch):
    """The test device plays a GPU: card 0 has a stream that runs late, and card 1 is pinned memory."""
    for module in (devices, tensors):
        monkeypatch.setattr(module, "is_gpu", lambda place: str(place) == "Place(acme:0)")
    monkeypatch.setattr(devices, "is_pinned", lambda place: str(place) == "Place(acme:1)")
    monkeypatch.setattr(devices, "HAS_PINNED_MEMORY", True)
    monkeypatch.setattr(core, "_get_current_stream", lambda index: types.SimpleNamespace(synchronize=synchronize))


@on_a_device
def test_the_guard_waits_for_the_stream(gpu):
    def late(x, weight, epsilon):
        y, right = tensor(np.full(x.shape, np.nan)), values(x)
        right = (right / np.sqrt((right**2).mean(-1, keepdims=True) + epsilon) * values(weight)).astype("float32")
        queued.append(lambda: ctypes.memmove(y.data_ptr(), right.ctypes.data, right.nbytes))
        return y

    kernel = nd.register(nd.Kernel("rms_norm", backend="late", devices=["acme"], dtypes=["float32"], forward=late))
    with nd.use_backends("late"):
        nd.rms_norm(tensor(X), tensor(np.ones(len(X[0]))))
    nd.unregister(kernel)
    assert backends("rms_norm") == {"late"}


def calls(x, scores, weight):
    heads, running = x.reshape([1, 2, 1, 40]), (weight.detach().clone(), weight.detach().clone())
    yield nd.rms_norm(x, weight)
    yield sum(nd.add_rms_norm(x, x * 2, weight))
    yield nd.layer_norm(x, weight, weight)
    yield nd.batch_norm(x, *running, weight, weight, training=True, data_format="NC")
    yield nd.batch_norm(x, *running, weight, weight, data_format="NC")
    yield nd.masked_softmax(scores, causal=True)
    yield nd.masked_mean(x, x > 0)
    yield nd.attention(heads, heads, heads, causal=True, window=1)


def train(*inputs):
    for result in calls(*inputs):
        result.sum().backward()


@contextlib.contextmanager
def forbidding(*functions):
    with contextlib.ExitStack() as stack:
        for owner, name in functions:
            stack.enter_context(mock.patch.object(owner, name, side_effect=AssertionError(f"{name} was called")))
        yield


def inputs_on(place):
    return [tensor(normal(*shape), trainable=True, place=place) for shape in ([2, 40], [1, 1, 3, 3], [40])]


@on_a_device
def test_constants_are_uploaded_once():
    inputs = inputs_on(card(0))
    with paddle.no_grad():
        for _ in range(3):
            list(calls(*inputs))
        with forbidding((paddle, "to_tensor")):
            list(calls(*inputs))
    assert backends("rms_norm") == {"composed"}


@on_a_device
def test_a_capture_meets_no_blocking_copy(gpu):
    inputs = inputs_on(card(0))
    train(*inputs)
    tensors._uploads.clear()
    blocking = (paddle, "to_tensor"), (paddle.Tensor, "_copy_to"), (paddle.Tensor, "numpy")
    with forbidding(*blocking), mock.patch.object(devices, "is_capturing_graph", return_value=True):
        train(*inputs)
    assert backends("rms_norm") == {"composed"}


@on_a_device
def test_a_call_that_has_never_been_checked_is_not_captured(gpu):
    inputs = inputs_on(card(0))
    with (
        mock.patch.object(devices, "is_capturing_graph", return_value=True),
        pytest.raises(nd.KernelError, match="run it once before"),
    ):
        train(*inputs)


@on_a_device
def test_a_queued_upload_holds_no_python_object(gpu):
    held, copy_to = [], paddle.Tensor._copy_to

    def holding_until_done(source, place, blocking):
        held.extend([source] * (not blocking))
        return copy_to(source, place, True)

    array = np.arange(3, dtype=np.float32)
    reference = weakref.ref(array)
    with mock.patch.object(paddle.Tensor, "_copy_to", holding_until_done):
        uploaded = tensors.copy_to(tensors.wrap_array(array), card(0))
    del array
    assert held
    assert reference() is None
    assert (str(uploaded.place), values(uploaded).tolist()) == (str(card(0)), [0, 1, 2])


@on_a_device
def test_pinned_batches_are_moved(gpu):
    *on_gpu, weight = inputs_on(card(0))
    pinned = inputs_on(card(1))[:2]
    for make in (
        lambda x, _: nd.rms_norm(x, weight),
        lambda x, _: nd.compat.fused_rms_norm(x, weight, None, 1e-6, 1)[0],
        lambda x, _: nd.nn.BatchNorm(40, data_format="NC")(x),
        lambda _, scores: nd.masked_softmax(on_gpu[1], scores),
        lambda _, heads: nd.attention(heads, heads, heads, return_weights=True)[0],
    ):
        expected, actual = make(*on_gpu), make(*pinned)
        assert str(actual.place) == str(card(0))
        np.testing.assert_array_equal(values(actual), values(expected))
    nd.rms_norm(pinned[0], weight).sum().backward()
    assert str(pinned[0].grad.place) == str(card(1))
    assert backends("rms_norm") == {"composed"}


@on_a_device
def test_a_device_library_gets_no_host_tensor():
    def all_gather(received, sent, group):
        raise KeyError(str(sent.place), str(received.place))

    channel, rank = Channel(types.SimpleNamespace(nranks=2, backend="XCCL")), {"device_type": "acme", "device_id": 1}
    with (
        mock.patch.object(paddle.distributed, "all_gather", all_gather),
        mock.patch.object(paddle.distributed, "ParallelEnv", return_value=types.SimpleNamespace(**rank)),
        pytest.raises(KeyError) as caught,
    ):
        channel.gather(Header(Phase.FORWARD, 1, 8, 1), np.zeros(1), devices.device_at(devices.host_place()))
    assert caught.value.args == (str(card(1)),) * 2


def test_an_xpu_stream_is_read_where_paddle_gives_it_out(monkeypatch):
    monkeypatch.setattr(core, "_xpu_get_current_stream", lambda i: types.SimpleNamespace(xpu_stream=70 + i), False)
    assert devices.stream_reader("xpu", 1)() == 71
    monkeypatch.delattr(core, "_xpu_get_current_stream")
    with pytest.raises(ValueError, match="no stream for xpu"):
        devices.stream_reader("xpu", 1)
