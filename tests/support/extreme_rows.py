"""Norms of rows whose squares overflow or underflow, beside ordinary ones."""

import numpy as np
import paddle

import normdispatch as nd
from normdispatch.dtypes import round_values
from support.tensors import assert_close, normal, tensor, values

# Each is a dtype, the size of the extreme rows, and epsilon.
EXTREMES = [
    ("float32", 1e20, 1e-5),
    ("float32", 5e37, 1e-5),
    ("float32", 1e-22, 0.0),
    ("float32", 1e-22, 2.0**-146),
    ("float32", 1e-41, 0.0),
    ("bfloat16", 1e30, 1e-5),
    ("bfloat16", 1e-30, 0.0),
    ("float64", 1e200, 1e-5),
    ("float64", 1e-200, 0.0),
]


def _batch_norm(x, weight, bias, epsilon):
    running = (paddle.ones(weight.shape, weight.dtype) for _ in range(2))
    return nd.batch_norm(x, *running, weight, bias, True, epsilon=epsilon)


def _channels_last(x, weight, bias, epsilon):
    return nd.instance_norm(x.transpose([0, 2, 1]), weight, bias, epsilon, data_format="NLC").transpose([0, 2, 1])


# Each takes x of [1, rows, width]. The row norms have parameters along a row, and the others one for each row.
ROW_NORMS = {"rms_norm": lambda x, w, b, epsilon: nd.rms_norm(x, w, epsilon, bias=b), "layer_norm": nd.layer_norm}
NORMS = ROW_NORMS | {"instance_norm": nd.instance_norm, "channels_last": _channels_last, "batch_norm": _batch_norm}


def results_and_references(name, dtype, size, epsilon, rows=20, width=288):
    """y and the three gradients, each with its float64 value and scale. Odd rows are extreme."""
    sizes = np.where(np.arange(rows) % 2, size, 1.0)[:, None]
    x = round_values((normal(1, rows, width) + 0.5) * sizes, dtype)
    # This keeps the gradient of a tiny row finite, and that of a huge row above the tolerance's floor.
    grad = round_values(normal(1, rows, width, seed=1) * np.clip(sizes, 1e-10, 1e15), dtype)
    shape, summed = ((1, width), (0, 1)) if name in ROW_NORMS else ((rows, 1), (0, 2))
    wide = "float64" if dtype == "float64" else "float32"
    weight, bias = (round_values(normal(*shape, seed=seed), wide) for seed in (2, 3))
    inputs = tensor(x, dtype, True), tensor(weight.ravel(), wide, True), tensor(bias.ravel(), wide, True)
    y = NORMS[name](*inputs, epsilon)
    y.backward(tensor(grad, dtype))

    def centred(array):
        return array if name == "rms_norm" else array - array.mean(-1, keepdims=True)

    h = centred(x / sizes)
    inverse = 1 / np.sqrt(np.square(h).mean(-1, keepdims=True) + epsilon / sizes / sizes)
    n, g = h * inverse, grad * weight
    dx = (centred(g) - n * (g * n).mean(-1, keepdims=True)) * inverse / sizes
    return [
        (y, n * weight + bias, None),
        (inputs[0].grad, dx, np.broadcast_to(np.abs(dx).max(-1, keepdims=True), dx.shape)),
        (inputs[1].grad, (grad * n).sum(summed), (np.abs(grad) * (np.abs(n) + 1)).sum(summed)),
        (inputs[2].grad, grad.sum(summed), np.abs(grad).sum(summed)),
    ]


def check_normalised(*arguments, **shape):
    for result, expected, scale in results_and_references(*arguments, **shape):
        assert_close(result, expected, scale)


def check_nan(*arguments):
    for result, expected, _ in results_and_references(*arguments)[:2]:
        assert np.isnan(values(result)[:, 1::2]).all()
        assert_close(tensor(values(result)[:, ::2], arguments[1]), expected[:, ::2])


def check_equal_huge_values(name):
    x, weight = tensor(np.full((1, 40, 40), -3e38), trainable=True), tensor(np.ones(40))
    y, grad = NORMS[name](x, weight, weight, 0.25), normal(1, 40, 40)
    y.backward(tensor(grad))
    assert_close(y, np.ones(x.shape))
    assert_close(x.grad, 2 * (grad - grad.mean(-1, keepdims=True)))
