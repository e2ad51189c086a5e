"""A plugin whose kernels crash, hang or are wrong."""

import os
import time

import normdispatch as nd
from support import kernels


def kernel(op, dtype, **fields):
    return nd.Kernel(op, backend="acme", devices=["cpu"], dtypes=[dtype], **fields)


def backward(grad, x, weight, epsilon):
    os.abort()


@nd.hookimpl
def normdispatch_kernels():
    print("chatter from the plugin")
    yield kernel("rms_norm", "float32", forward=kernels.forward, backward=backward, tested_on="a [bold]stand-in")
    yield kernel("rms_norm", "float64", forward=lambda x, weight, epsilon: x * 0)
    yield kernel("masked_mean", "float32", forward=lambda values, mask: time.sleep(600))
    yield nd.Unavailable("other", "no driver")
