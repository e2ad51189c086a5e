"""A plugin for a later contract."""

import normdispatch as nd
from support.kernels import forward


@nd.hookimpl
def normdispatch_kernels():
    yield nd.Kernel("rms_norm", backend="newer", devices=["cpu"], dtypes=["float32"], forward=forward, contract=99)
