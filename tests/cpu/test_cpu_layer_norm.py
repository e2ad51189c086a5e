"""The LayerNorm and gated RMSNorm kernels of each instruction set that the machine has."""

import itertools

import numpy as np
import paddle
import pytest

import normdispatch as nd
from normdispatch.dtypes import FLOATS
from support.tensors import assert_close, normal, tensor, values

NARROW = ("float32", "float16", "bfloat16")
EPSILON = 1e-5


@pytest.fixture(autouse=True)
def served_by_the_cpu_kernels():
    nd.configure(verify="off")
    yield
    assert {backend for _, backend in (*nd.stats().calls, *nd.stats().backward_calls)} == {"cpu"}


def row_mean(array):
    return array.mean(-1, keepdims=True)


def trainable(arrays, dtypes):
    return [tensor(array, dtype, trainable=True) for array, dtype in zip(arrays, dtypes, strict=True)]


def parameters(width):
    return [1 + normal(width, seed=seed) / 2 for seed in (1, 2)]


def check_layer_norm(array, dtype, residual_dtype=None, out_dtype=None):
    x, weight, bias = inputs = trainable([array, *parameters(array.shape[-1])], [dtype] * 3)
    if residual_dtype:
        residual = tensor(normal(*array.shape, seed=4), residual_dtype)
        y, h = nd.add_layer_norm(x, residual, weight, bias, EPSILON, out_dtype=out_dtype)
        assert_close(h, values(x) + values(residual))
    else:
        y, h = nd.layer_norm(x, weight, bias, EPSILON, out_dtype=out_dtype), x
    grad = tensor(normal(*array.shape, seed=3), out_dtype or dtype)
    dx, dweight, dbias = paddle.grad([y], inputs, [grad])

    h, w, b, grad = map(values, (h, weight, bias, grad))
    d = h - h[:, :1]  # so that a large mean costs the float64 reference nothing
    d -= row_mean(d)
    r = 1 / np.sqrt(row_mean(d * d) + EPSILON)
    n, g = d * r, grad * w
    size = np.abs(n) + row_mean(np.abs(n))  # the mean is a sum of terms too
    assert_close(y, n * w + b, size * np.abs(w) + np.abs(b))
    dx_size = r * (np.abs(g) + row_mean(np.abs(g)) + size * row_mean(np.abs(g) * size))
    assert_close(dx, r * (g - row_mean(g) - n * row_mean(g * n)), dx_size)
    assert_close(dweight, (grad * n).sum(0), (np.abs(grad) * size).sum(0))
    assert_close(dbias, grad.sum(0), np.abs(grad).sum(0))


def check_gate(gates, dtype, gate_dtype, out_dtype):
    arrays = [normal(*gates.shape, seed=5), *parameters(gates.shape[-1]), gates]
    x, weight, bias, gate = inputs = trainable(arrays, [dtype, dtype, dtype, gate_dtype])
    y = nd.rms_norm(x, weight, EPSILON, bias=bias, gate=gate, out_dtype=out_dtype)
    grad = tensor(normal(*gates.shape, seed=3), out_dtype)
    dx, dweight, dbias, dgate = paddle.grad([y], inputs, [grad])

    x, w, b, gate, grad = map(values, (*inputs, grad))
    r, sigmoid, rest = 1 / np.sqrt(row_mean(x * x) + EPSILON), 1 / (1 + np.exp(-gate)), 1 / (1 + np.exp(gate))
    n, silu = x * r, gate * sigmoid
    z, size, inner = n * w + b, np.abs(n * w) + np.abs(b), grad * silu
    g = inner * w
    assert_close(y, z * silu, size * np.abs(silu))
    assert_close(dgate, grad * z * (sigmoid + silu * rest), np.abs(grad) * size * (sigmoid + np.abs(silu) * rest))
    assert_close(dx, r * (g - n * row_mean(g * n)), r * (np.abs(g) + np.abs(n) * row_mean(np.abs(g * n))))
    assert_close(dweight, (inner * n).sum(0), np.abs(inner * n).sum(0))
    assert_close(dbias, inner.sum(0), np.abs(inner).sum(0))


def with_means(rows, width, large=30.0):
    """Every third row is far from zero, which gives it a second pass."""
    return normal(rows, width) + large * (np.arange(rows)[:, None] % 3 == 1)


@pytest.mark.parametrize("dtype", FLOATS)
def test_every_tail_length(isa, dtype):
    for width in [*range(1, 35), 63, 64, 65, 511, 513, 1025, 2048, 2081]:
        check_layer_norm(with_means(35 if width < 100 else 5, width), dtype, dtype if width % 3 == 0 else None)
        check_gate(3 * normal(3, width), dtype, dtype, dtype)


@pytest.mark.parametrize("dtype", NARROW)
def test_every_mix_of_narrow_dtypes(isa, dtype):
    for other, out_dtype in itertools.product(NARROW, NARROW):
        check_layer_norm(with_means(37, 96), dtype, other, out_dtype)
        check_gate(3 * normal(37, 96), dtype, other, out_dtype)


@pytest.mark.parametrize(("dtype", "largest"), [("float32", 1e7), ("float64", 1e15)])
def test_the_variance_survives_any_mean(isa, dtype, largest):
    check_layer_norm(10000 + np.array([[0.0, 1, 2, 5]]), dtype)
    means = np.concatenate([np.linspace(-2, 2, 21), np.geomspace(3, largest, 20)])[:, None]
    for width in (7, 768, 3001):
        check_layer_norm(means + normal(len(means), width), dtype)


def test_squares_that_overflow_about_zero_are_taken_about_the_mean(isa):
    check_layer_norm(np.array([[1e18], [1e21]]) + 1e16 * normal(2, 1000), "float32")


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("width", [1, 3, 768, 70001])
def test_a_constant_row_gives_exactly_the_bias(isa, dtype, width):
    constants = [0.0, 0.7, -12345.678, *([] if dtype == "float16" else [1e-30, 1e30, -3e38])]
    x = tensor(np.repeat(np.array(constants)[:, None], width, 1), dtype)
    weight, bias = (tensor(array, dtype) for array in parameters(width))
    assert (values(nd.layer_norm(x, weight, bias)) == values(bias)).all()
    assert not values(nd.layer_norm(x)).any()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_gates_far_from_zero(isa, dtype):
    limit = 120 if dtype == "float32" else 700
    check_gate(np.linspace(-limit, limit, 4000).reshape(40, 100), dtype, dtype, dtype)


@pytest.mark.parametrize("pair", [(-0.1, 0.3), (1000.1, 1000.3)], ids=str)
def test_a_very_wide_row_does_not_drift(isa, pair):
    y = nd.layer_norm(tensor(np.tile(pair, (1, (1 << 20) + 3))), epsilon=0.0)
    assert_close(y, np.tile([-1, 1], (1, (1 << 20) + 3)))


def test_sums_over_a_million_rows_do_not_drift(isa):
    rows = 1_000_000
    weight, bias = tensor([1, 1], trainable=True), tensor([0, 0], trainable=True)
    nd.layer_norm(tensor(np.tile([0, 2], (rows, 1))), weight, bias, 0.0).backward(paddle.full([rows, 2], 0.1))
    assert_close(weight.grad, [-0.1 * rows, 0.1 * rows])
    assert_close(bias.grad, [0.1 * rows] * 2)


def results(x, other, grad, weight, bias):
    """Every result that has a row per input row, and then the four sums over rows."""
    x, other, weight, bias = leaves = [t.detach() for t in (x, other, weight, bias)]
    for leaf in leaves:
        leaf.stop_gradient = False
    y, total = nd.add_layer_norm(x, other, weight, bias)
    dx, *sums = paddle.grad([y, total], [x, weight, bias], [grad, grad])
    gated = nd.rms_norm(x, weight, bias=bias, gate=other)
    gated_grads = paddle.grad([gated], leaves, [grad])
    return [t.numpy() for t in (nd.layer_norm(x, weight, bias), y, total, dx, gated, *gated_grads, *sums)]


def operands(rows, width, dtype):
    arrays = with_means(rows, width), normal(rows, width, seed=3), normal(rows, width, seed=4), *parameters(width)
    return [tensor(array, dtype) for array in arrays]


@pytest.mark.parametrize("dtype", FLOATS)
def test_nan_and_infinity_stay_in_their_rows(isa, dtype):
    x, *others = operands(40, 64, dtype)
    array = values(x)
    array[3, 0], array[18, 63] = np.nan, np.inf
    clean, spoilt = results(x, *others)[:-4], results(tensor(array, dtype), *others)[:-4]
    for before, after in zip(clean, spoilt, strict=True):
        assert np.flatnonzero((before != after).any(axis=1)).tolist() == [3, 18]
    assert np.isnan(values(paddle.to_tensor(spoilt[0]))[[3, 18]]).all()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(2051, 128), (151, 2051)], ids=str)
def test_the_thread_count_changes_no_bit(isa, dtype, shape):
    tensors, runs = operands(*shape, dtype), []
    for num_threads in (1, 2, 5):
        nd.configure(num_threads=num_threads)
        runs.append([result.tobytes() for result in results(*tensors)])
    assert runs[0] == runs[1] == runs[2]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("width", [32, 75, 4096])
def test_a_row_does_not_depend_on_the_other_rows(isa, dtype, width):
    *data, weight, bias = operands(53, width, dtype)
    together = results(*data, weight, bias)[:-4]
    for row in (0, 1, 18, 19, 52):
        alone = results(*(t[row : row + 1].clone() for t in data), weight, bias)[:-4]
        assert [a.tobytes() for a in alone] == [a[row].tobytes() for a in together]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_outputs_beyond_the_cache_match_small_ones(isa, dtype):
    nd.configure(num_threads=4)  # with fewer, some processors never write past the cache
    *data, weight, bias = operands(37, 96, dtype)
    copies = (13 << 20) // data[0].numpy().nbytes
    small = results(*data, weight, bias)[:-4]
    large = results(*(paddle.to_tensor(np.tile(t.numpy(), (copies, 1))) for t in data), weight, bias)[:-4]
    for expected, actual in zip(small, large, strict=True):
        assert actual.tobytes() == expected.tobytes() * copies
