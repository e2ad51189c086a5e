"""A plugin that takes another backend's name."""

import normdispatch as nd
from support.kernels import forward


@nd.hookimpl
def normdispatch_kernels():
    yield nd.Kernel("rms_norm", backend="cpu", devices=["cpu"], dtypes=["float32"], forward=forward, priority=500)
