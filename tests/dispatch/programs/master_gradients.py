"""AMP adds its final hook before our first training call, and so before our wrapper is in place."""

import paddle
from paddle.amp.auto_cast import amp_global_state

import normdispatch as nd
from support import kernels
from support.tensors import tensor

nd.register(
    nd.Kernel("rms_norm", backend="acme", devices="cpu", dtypes="float32", forward=kernels.forward, differentiable=True)
)
early = paddle.create_parameter([1, 2], "bfloat16", default_initializer=paddle.nn.initializer.Constant(1))
amp_global_state().use_master_grad, amp_global_state().model_parameters = True, [early]
for _ in range(2):
    early.clear_gradient(False)
    with paddle.amp.auto_cast(enable=False):
        y = nd.rms_norm(early.astype("float32"), tensor([1, 2]))
    y.backward()
    assert early.grad.dtype == paddle.float32
assert nd.stats().backward_calls == {("rms_norm", "acme"): 2}
