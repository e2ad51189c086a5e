"""A plugin with a kernel for an op of its own."""

import normdispatch as nd
from support import user_ops

user_ops.define_soft_sign()


@nd.hookimpl
def normdispatch_kernels():
    functions = {"forward": user_ops.forward, "backward": user_ops.backward}
    yield nd.Kernel("acme.soft_sign", backend="acme", devices=["cpu"], dtypes=["float32"], **functions)
