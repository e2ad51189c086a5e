"""Import normdispatch before Paddle, and first use it in the situation that the argument names."""

import sys

import normdispatch as nd

assert "paddle" not in sys.modules

import paddle  # noqa: E402
from paddle.distributed.fleet.utils import recompute  # noqa: E402


def block(x):
    return nd.rms_norm(x * 2, epsilon=0) * 5


x = paddle.to_tensor([[1.0, 7.0]], stop_gradient=False)
if sys.argv[1] == "recompute":
    y = recompute(block, x, use_reentrant=False, preserve_rng_state=False)
else:
    y = paddle.jit.to_static(block, full_graph=sys.argv[1] == "ast")(x)
y.sum().backward()
assert paddle.allclose(y, x)
assert paddle.allclose(x.grad, paddle.to_tensor([[0.84, -0.12]]))
assert nd.explain(nd.rms_norm, x).backward_backend == "cpu"
