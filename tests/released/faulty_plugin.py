"""A plugin with a wrong kernel and one that crashes, which give a check its failures and a report its advice."""

import os

import normdispatch as nd
from released.plugin import masked_mean


@nd.hookimpl
def normdispatch_kernels():
    common = {"devices": ["cpu"], "dtypes": ["float32"]}
    yield nd.Kernel("masked_mean", backend="wrong", forward=lambda *inputs: masked_mean(*inputs) + 1, **common)
    yield nd.Kernel("mask_add", backend="crashing", forward=lambda *inputs: os._exit(1), **common)
