"""A plugin is loaded, and a setting names its op, before that op is defined."""

import warnings

import normdispatch as nd
from normdispatch.testing import load_plugin
from support import user_ops
from support.tensors import tensor


@nd.hookimpl
def normdispatch_kernels():
    yield nd.Kernel("acme.soft_sign", backend="acme", devices=["cpu"], dtypes=["float32"], forward=user_ops.forward)


warnings.simplefilter("error", nd.DispatchWarning)
load_plugin("__main__")
nd.rms_norm(tensor([[1, 2]]))
user_ops.check_soft_sign(user_ops.define_soft_sign())
assert nd.stats().calls["acme.soft_sign", "acme"] == 2
