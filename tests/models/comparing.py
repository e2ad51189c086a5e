"""Compare a patched layer with its stock self."""

import contextlib
import itertools
from unittest import mock

import numpy as np
import paddle

import normdispatch as nd
from normdispatch.verify.tolerances import tolerance

WIDTH = 64
EPSILON = 0.01  # large, so that reading the wrong attribute shows
HALF = ("bfloat16", "float16")
COARSEST_FIRST = (*HALF, "float32", "float64")
DTYPE_PAIRS = list(itertools.product(COARSEST_FIRST, repeat=2))


def random_tensor(shape, dtype="float32", seed=0):
    return paddle.to_tensor(np.random.default_rng(seed).normal(size=shape).astype("float32")).astype(dtype)


def as_array(tensor):
    return tensor.astype("float64").numpy()


def dtype_name(tensor):
    return str(tensor.dtype).removeprefix("paddle.")


def assert_close(actual, expected, precision="float32"):
    """Same dtype and shape, and values within the project's tolerance for `precision`."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    actual, expected = as_array(actual), as_array(expected)
    assert np.isfinite(expected).all()
    # The terms behind each value are not known here, so the largest value stands in for their size.
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance(precision).relative * np.abs(expected).max())


def rms_norm_calls():
    return sum(count for (op, _), count in nd.stats().calls.items() if op == "rms_norm")


@contextlib.contextmanager
def half_multiply():
    """Lend the CPU the multiply that accelerators have, so that stock code runs in every pair of dtypes.

    The product of two half values is exact in float32, so rounding it afterwards gives the same bits.
    """
    native = paddle.Tensor.__mul__

    def multiply(a, b):
        if not isinstance(b, paddle.Tensor):
            return native(a, b)
        wide = "float64" if "float64" in (dtype_name(a), dtype_name(b)) else "float32"
        return native(a.astype(wide), b.astype(wide)).astype(a.dtype if a.dtype == b.dtype else wide)

    with mock.patch.object(paddle.Tensor, "__mul__", multiply):
        yield


def fused_kernel(x, weight, epsilon, *_):
    """What the fused kernels compute, none of which runs on a CPU: one rounding, to the weight's dtype."""
    x = x.astype("float32")
    return (x * paddle.rsqrt((x * x).mean(-1, keepdim=True) + epsilon) * weight.astype("float32")).astype(weight.dtype)


def set_random_weight(layer, dtype):
    layer.weight = paddle.base.framework.EagerParamBase.from_tensor(random_tensor([WIDTH], dtype, seed=1))
    layer.weight.stop_gradient = False


def _forward_and_backward(layer, call, dtype, shape):
    x = random_tensor(shape, dtype)
    x.stop_gradient = False
    y = call(layer, x)
    return y, paddle.grad(y, [x, *layer.parameters()], random_tensor(shape, dtype_name(y), seed=2))


def assert_patched_matches_stock(layer, x_dtype, *, call=lambda layer, x: layer(x), shape=(2, 8, WIDTH), via=()):
    """Values, rounding order, dtypes and gradients. `via` lists further dtypes that the stock code passes through."""
    with half_multiply():
        expected, expected_grads = _forward_and_backward(layer, call, x_dtype, shape)

    patch = nd.patch(layer)
    assert (len(patch.patched), patch.skipped) == (1, ())
    calls_before = rms_norm_calls()
    actual, actual_grads = _forward_and_backward(layer, call, x_dtype, shape)
    assert rms_norm_calls() == calls_before + 1
    patch.undo()

    # Stock classes take their statistics in float32, even of float64.
    dtypes = {x_dtype, "float32", *via, *map(dtype_name, layer.parameters())}
    precision = min(dtypes, key=COARSEST_FIRST.index)
    assert_close(actual, expected, precision)
    # Another rounding order changes about a quarter of the values; float32 noise tips very few over a boundary.
    assert np.isclose(as_array(actual), as_array(expected), rtol=1e-5, atol=0).mean() >= 0.99
    for actual_grad, expected_grad in zip(actual_grads, expected_grads, strict=True):
        assert_close(actual_grad, expected_grad, precision)
