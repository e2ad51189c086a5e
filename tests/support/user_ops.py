"""A user's op, with its answers worked out by hand in NumPy."""

import numpy as np
import paddle

import normdispatch as nd
from support.tensors import assert_close, normal, tensor, values


def define_soft_sign(**fields):
    @nd.op("acme.soft_sign", **{"examples": [{"x": [4, 64], "gain": [64]}], **fields})
    def soft_sign(x, gain, *, shift=1.0):
        return x * paddle.rsqrt(x * x + shift) * gain

    return soft_sign


def forward(x, gain, shift=1.0):
    return x / paddle.sqrt(x * x + shift) * gain


def backward(grad, x, gain, shift=1.0):
    inverse = 1 / paddle.sqrt(x * x + shift)
    return grad * gain * shift * inverse * inverse * inverse, (grad * x * inverse).sum(0)


def check_soft_sign(soft_sign, dtype="float32", frozen=None, place=None, rows=4, **options):
    """Run it twice, since the first call is checked and the second is trusted."""
    for seed in (0, 10):
        x = tensor(normal(rows, 64, seed=seed), dtype, frozen != "x", place)
        gain = tensor(normal(64, seed=seed + 1), dtype, frozen != "gain", place)
        grad = tensor(normal(rows, 64, seed=seed + 2), dtype, place=place)
        y = soft_sign(x, gain, **options)
        y.backward(grad)
        shift = options.get("shift", 1.0)
        inverse = 1 / np.sqrt(values(x) ** 2 + shift)
        assert (y.dtype, str(y.place)) == (x.dtype, str(x.place))
        assert_close(y, values(x) * inverse * values(gain))
        expected = values(grad) * values(gain) * shift * inverse**3, (values(grad) * values(x) * inverse).sum(0)
        for name, it, right in zip(("x", "gain"), (x, gain), expected, strict=True):
            if name == frozen:
                assert it.grad is None
            else:
                assert (it.grad.dtype, str(it.grad.place)) == (x.dtype, str(x.place))
                assert_close(it.grad, right)
