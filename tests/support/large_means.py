"""LayerNorm under a large mean, held closer than the shared cases hold it, since those allow for a rounded mean."""

import numpy as np

import normdispatch as nd
from support.tensors import assert_close, tensor, values


def check_large_means():
    """https://github.com/pytorch/pytorch/issues/51102"""
    assert_close(nd.layer_norm(tensor([10000, 10001, 10002, 10005])), [-1.069043, -0.534522, 0, 1.603565])
    for width in (7, 1000, 512 * 512):
        assert not values(nd.layer_norm(tensor(np.full(width, 0.7)))).any(), width

    # Float32 holds these values exactly, but not their mean.
    for width in (7, 9001):
        spread, grad = np.random.default_rng(0).integers(-3, 4, (2, width))
        inverse = 1 / np.sqrt(spread.var() + 1e-5)
        n = (spread - spread.mean()) * inverse
        x = tensor(spread + 1e6, trainable=True)
        y = nd.layer_norm(x)
        y.backward(tensor(grad))
        assert_close(y, n)
        assert_close(x.grad, (grad - grad.mean() - n * (grad * n).mean()) * inverse)
