"""Checks of whether the default device is served. The first argument names the function to run."""

import ctypes
import os
import sys
import threading
from pathlib import Path

import normdispatch_sycl
import paddle

import normdispatch as nd
from support.rms_norm import X, Y
from support.tensors import assert_close, tensor


def verdict():
    nd.reset_stats()
    assert_close(nd.rms_norm(tensor(X)), Y)
    reason = dict(nd.explain(nd.rms_norm, tensor(X)).candidates)["sycl"]
    assert (("rms_norm", "sycl") in nd.stats().calls) == (reason is None)
    return reason


def served():
    assert verdict() is None


def served_with_a_wait():
    """The queue is held back for a while, and another reads the result at once, as after an event that does nothing."""
    served()
    device = ctypes.CDLL(os.path.join(os.environ["CUSTOM_DEVICE_ROOT"], "device.so"))
    source, x, copy = tensor(X), tensor([[1, 0]]), tensor([[0, 0]])
    nd.configure(verify="off")  # A check would wait for the device, and hide a kernel that does not.
    nd.rms_norm(x)
    queue = paddle.device.current_stream().stream_base.raw_stream
    device.copy_when_released(*map(ctypes.c_void_p, (queue, x.data_ptr(), source.data_ptr(), 8)))
    threading.Timer(0.5, device.release).start()
    y = nd.rms_norm(x)
    device.copy_on_another_queue(*map(ctypes.c_void_p, (copy.data_ptr(), y.data_ptr(), 8)))
    assert_close(copy, Y)


def served_once_configured():
    assert "NORMDISPATCH_SYCL_DEVICES" in verdict()
    normdispatch_sycl.configure(devices=" Sycl ")
    assert verdict() is None
    normdispatch_sycl.configure(devices=None)
    assert verdict()


def left_alone():
    assert "not known to be a SYCL runtime" in verdict()
    assert "libsycl" not in Path("/proc/self/maps").read_text()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
