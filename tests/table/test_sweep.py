"""Every kernel that we wrap, on a sound device: it is checked, is not accused, and gives the same bits."""

import fnmatch
import importlib

import numpy as np
import paddle
import pytest
from paddle.nn import functional as F

import normdispatch as nd
from normdispatch.dtypes import HALVES
from normdispatch.table import policy
from normdispatch.table.rules import Listed, Rules, reason_to_leave
from support.devices import device_environment
from support.own_process import own_process
from support.tensors import normal, tensor
from table.calls import FLOAT_CALLS, FULL_PRECISION_CALLS, RANDOM_CALLS, highest_order, results_of
from table.mirror import mirror
from table.uncalled import UNCALLED

# Paddle's own code refuses these on a plug-in device, so they run on the CPU alone.
ONLY_ON_CPU = "paddle.linalg.eig(", "paddle.linalg.lstsq("


def compare_with_the_cpu(call, dtypes):
    paddle.set_device("cpu")
    if call.startswith(ONLY_ON_CPU) or (order := highest_order(call)) is None:
        return
    on_cpu = results_of(call, "float32", order)
    paddle.set_device("acme")
    for dtype in dtypes:
        results = results_of(call, dtype, order)
        assert [it.shape for _, it in results] == [it.shape for _, it in on_cpu], call
        for (_, actual), (_, expected) in zip(results, on_cpu, strict=True):
            if dtype == "float32" and call not in RANDOM_CALLS:
                np.testing.assert_array_equal(actual, expected, call)


def sweep(dtypes):
    """Return the names of the kernels that ran."""
    nd.configure(verify="always", disable="cpu")
    with nd.enable():
        for call in [*FLOAT_CALLS, *FULL_PRECISION_CALLS, *RANDOM_CALLS]:
            compare_with_the_cpu(call, ["float32"] if call in FULL_PRECISION_CALLS else dtypes)
    stats = nd.stats()
    assert not stats.fallbacks
    # Only the device can read what its `rnn` has saved.
    assert {op for op, it in (*stats.calls, *stats.backward_calls) if it == "device.unchecked"} <= {"paddle.rnn_grad"}
    return {(op.removeprefix("paddle."), backend) for op, backend in (*stats.calls, *stats.backward_calls)}


@own_process(lambda _: device_environment("acme", opaque=True), "-o", "console_output_style=classic")
def test_half_types_run_through_the_devices_float32_kernels():
    mirror("acme", has_halves=False)
    ran = sweep(HALVES)
    assert {("matmul", "device.float32"), ("matmul", "device"), ("adamw", "device.float32")} <= ran


@own_process(lambda _: device_environment("acme", opaque=True))
def test_every_kernel_is_called_or_listed_with_the_reason_why_not(request):
    mirror("acme", has_halves=True)
    sweep(["float32", *HALVES])
    paddle.set_flags({"FLAGS_use_stride_kernel": False})  # Executors use these other kernels for views.
    request.addfinalizer(lambda: paddle.set_flags({"FLAGS_use_stride_kernel": True}))
    called = {name for name, backend in sweep(["float32"]) if backend in ("device", "device.unchecked")}
    native = importlib.import_module("normdispatch.table._table")
    ours = {it["name"] for it in Rules([Listed(*it) for it in native.kernels()], {})}
    ours |= {it[0] for it in native.kernels() if it[1] == "acme" and not reason_to_leave(it[0])}
    ours -= policy.READ_ONLY_SIZES
    listed = {name for text in UNCALLED.values() for it in text.split() for name in fnmatch.filter(ours, it)}
    if not paddle.__version__.startswith("3.3."):
        pytest.skip("the list is that of Paddle 3.3")
    assert not (unexplained := ours - called - listed), " ".join(sorted(unexplained))
    assert sorted(called & listed) == []


@own_process(lambda _: device_environment("acme", opaque=True))
@pytest.mark.parametrize(
    "call",
    [
        "image * image[0] + image[:, :1, :1]",
        "F.conv2d(image, weight, padding=1)",
        "F.max_pool2d(image, 2)",
        "F.softmax(image, 1)",
        "F.log_softmax(image)",
        "image.transpose([0, 2, 3, 1]).reshape([-1, 70]) @ weight.reshape([70, -1])",
        "paddle.matmul(image, image[:1], transpose_x=True)",
        "paddle.matmul(image, image, transpose_y=True)",
    ],
)
def test_a_part_of_a_large_call_accuses_no_sound_kernel(call):
    mirror("acme", has_halves=True)
    paddle.set_device("acme")
    shapes = {"image": (3, 70, 41, 43), "weight": (70, 70, 3, 3)}
    known = {name: tensor(normal(*shape), trainable=True) for name, shape in shapes.items()} | {
        "paddle": paddle,
        "F": F,
    }
    with nd.enable():
        eval(call, known).square().sum().backward()
    stats = nd.stats()
    assert not stats.fallbacks
    assert {backend for _, backend in (*stats.calls, *stats.backward_calls)} == {"device", "host"}
