"""A sound plugin, which also has a kernel for an op of a later release."""

import normdispatch as nd
from support.kernels import forward


@nd.hookimpl
def normdispatch_kernels():
    yield nd.Kernel("rms_norm", backend="sound", devices=["cpu"], dtypes=["float32"], forward=forward)
    yield nd.Kernel("later_op", backend="sound", devices=["cpu"], dtypes=["float32"], forward=forward)
