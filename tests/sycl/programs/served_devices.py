"""Checks of whether the default device is served. The first argument names the function to run."""

import sys
from pathlib import Path

import normdispatch_sycl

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
