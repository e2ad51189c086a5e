"""A plugin that yields a kernel and then something else."""

import normdispatch as nd
from support.kernels import forward


@nd.hookimpl
def normdispatch_kernels():
    yield nd.Kernel("rms_norm", backend="half_done", devices=["cpu"], dtypes=["float32"], forward=forward, priority=500)
    yield "nonsense"
