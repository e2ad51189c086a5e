"""The GroupNorm kernels of each instruction set that the machine has."""

import itertools

import numpy as np
import paddle
import pytest

import normdispatch as nd
from normdispatch.dtypes import FLOATS
from normdispatch_cpu import _native
from support.tensors import assert_close, normal, tensor, values

EPSILON = 1e-5
INPUTS = ("x", "weight", "bias")

either_layout = pytest.mark.parametrize("layout", ["NCL", "NLC"])


@pytest.fixture(autouse=True)
def served_by_the_cpu_kernels():
    nd.configure(verify="off")
    yield
    assert {backend for _, backend in (*nd.stats().calls, *nd.stats().backward_calls)} == {"cpu"}


def swapped(array, layout):
    """Converts between [batch, channels, positions] and the layout, either way."""
    return np.ascontiguousarray(array.swapaxes(1, 2)) if layout == "NLC" else array


def data(batch, channels, positions):
    """Each channel of each sample has its own mean, so that mixing them up shows."""
    return normal(batch, channels, positions) + normal(batch, channels, 1, seed=5)


def operands(array, dtype, layout, parameter_dtype=None):
    """x, the weight, the bias, and the gradient of y."""
    x, grad = (tensor(swapped(it, layout), dtype) for it in (array, normal(*array.shape, seed=3)))
    weight, bias = (tensor(0.5 + normal(array.shape[1], seed=seed), parameter_dtype or dtype) for seed in (1, 2))
    return x, weight, bias, grad


def results(tensors, groups, layout, activation, trained=INPUTS):
    """y, and the gradients of the trained inputs."""
    leaves = {name: it.detach() for name, it in zip(INPUTS, tensors, strict=False)}
    for name in trained:
        leaves[name].stop_gradient = False
    x, weight, bias = leaves.values()
    y = nd.group_norm(x, groups, weight, bias, EPSILON, data_format=layout, activation=activation)
    return [y, *paddle.grad([y], [leaves[name] for name in trained], [tensors[3]])]


def as_bytes(tensors):
    return [it.numpy().tobytes() for it in tensors]


def check(array, groups, dtype, layout, activation, parameter_dtype=None):
    tensors = operands(array, dtype, layout, parameter_dtype)
    y, dx, dweight, dbias = results(tensors, groups, layout, activation)
    x, grad = (swapped(values(it), layout) for it in tensors[::3])
    w, b = (values(it)[:, None] for it in tensors[1:3])

    def mean(terms):
        means = terms.reshape(len(x), groups, -1).mean(-1, keepdims=True)
        return np.repeat(means, x.shape[1] // groups, 1)

    d = x - mean(x)
    r = 1 / np.sqrt(mean(d * d) + EPSILON)
    n = d * r
    # The mean is a sum of terms too. Only in float64 is its own rounding allowed to show.
    n_size = np.abs(n) + mean(np.abs(x) * r if dtype == "float64" else np.abs(n))
    z, z_size, g, g_size = n * w + b, n_size * np.abs(w) + np.abs(b), grad, np.abs(grad)
    if activation:
        sigmoid, rest = 1 / (1 + np.exp(-z)), 1 / (1 + np.exp(z))
        slope_size = sigmoid * (1 + np.abs(z) * rest)
        # An error in z moves the slope, whose own slope is within twice its size.
        g, g_size = grad * sigmoid * (1 + z * rest), g_size * slope_size * (1 + 2 * z_size * rest)
        z, z_size = z * sigmoid, z_size * slope_size
    h, h_size = g * w, g_size * np.abs(w)
    dx_size = r * (h_size + mean(h_size) + n_size * mean(h_size * n_size))
    assert_close(y, swapped(z, layout), swapped(z_size, layout))
    assert_close(dx, swapped(r * (h - mean(h) - n * mean(h * n)), layout), swapped(dx_size, layout))
    assert_close(dweight, (g * n).sum((0, 2)), (g_size * n_size).sum((0, 2)))
    assert_close(dbias, g.sum((0, 2)), g_size.sum((0, 2)))


@either_layout
@pytest.mark.parametrize("dtype", FLOATS)
def test_tails_of_planes_and_of_rows(isa, dtype, layout):
    lengths = [1, 2, 3, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 47, 64, 1025]
    for length, activation in zip(lengths, itertools.cycle([None, "silu", "silu"])):
        check(data(2, 6, length), 2, dtype, layout, activation)
        check(data(2, length, 17), length if length % 2 else 2, dtype, layout, None if activation else "silu")


@either_layout
@pytest.mark.parametrize(
    ("shape", "groups"),
    [((1100, 6, 5), 2), ((2, 7, 5000), 7), ((1, 2, 70001), 1), ((1, 2310, 3), 770)],
    ids=["several_samples_a_block", "a_short_last_block", "a_group_in_tiles", "many_channels"],
)
def test_each_way_of_cutting_a_tensor(isa, layout, shape, groups):
    check(data(*shape), groups, "float32", layout, "silu")


@either_layout
def test_parameters_of_another_dtype(isa, layout):
    for dtype, parameter_dtype in itertools.permutations(("float32", "float16", "bfloat16"), 2):
        check(data(2, 32, 40), 4, dtype, layout, "silu", parameter_dtype)


@either_layout
@pytest.mark.parametrize(("dtype", "largest"), [("float32", 1e7), ("float64", 1e12)])
def test_a_large_mean_costs_no_accuracy(isa, dtype, largest, layout):
    means = np.geomspace(1, largest, 8)[:, None, None]
    for positions, activation in ((3, "silu"), (300, None), (301, "silu")):
        check(means + data(8, 6, positions), 2, dtype, layout, activation)


@either_layout
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_constant_group_gives_exactly_the_bias(isa, dtype, layout):
    for positions in (3, 777):
        constants = np.array([0.0, 0.7, -12345.678])[:, None, None] * np.ones((6, positions))
        x, weight, bias, _ = operands(constants, dtype, layout)
        y = nd.group_norm(x, 2, weight, bias, data_format=layout)
        assert (swapped(values(y), layout) == values(bias)[:, None]).all()


@either_layout
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("activation", [None, "silu"])
def test_a_frozen_input_changes_no_other_gradient(dtype, layout, activation):
    tensors = operands(data(3, 6, 45), dtype, layout)
    everything = dict(zip(INPUTS, as_bytes(results(tensors, 2, layout, activation)[1:]), strict=True))
    for trained in (*itertools.combinations(INPUTS, 1), *itertools.combinations(INPUTS, 2)):
        assert as_bytes(results(tensors, 2, layout, activation, trained)[1:]) == [everything[it] for it in trained]


@either_layout
@pytest.mark.parametrize("positions", [3, 45])
def test_nan_and_infinity_stay_in_their_groups(isa, layout, positions):
    array = data(2, 6, positions)
    clean = results(operands(array, "float32", layout), 3, layout, "silu", ["x"])
    array[0, 2, 0], array[1, 5, -1] = np.nan, np.inf
    spoilt = results(operands(array, "float32", layout), 3, layout, "silu", ["x"])
    for before, after in zip(clean, spoilt, strict=True):
        expected, actual = (swapped(values(it), layout) for it in (before, after))
        expected[0, 2:4] = expected[1, 4:] = np.nan
        np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected))
        assert_close(tensor(np.nan_to_num(actual)), np.nan_to_num(expected))


@either_layout
@pytest.mark.parametrize(("shape", "groups"), [((1, 3, 150_001), 1), ((3, 64, 2500), 32), ((3001, 12, 13), 3)], ids=str)
def test_the_thread_count_changes_no_bit(layout, shape, groups):
    for dtype in ("float32", "bfloat16"):
        tensors, runs = operands(data(*shape), dtype, layout), []
        for num_threads in (1, 2, 5):
            nd.configure(num_threads=num_threads)
            runs.append(as_bytes(results(tensors, groups, layout, "silu")))
        assert runs[0] == runs[1] == runs[2]


@either_layout
def test_threads_share_a_group_only_if_there_are_too_few(layout):
    def threads_per_group(batch):
        x = tensor(swapped(data(batch, 4, (1 << 18) // batch), layout))
        y, dtypes = paddle.empty_like(x), dict.fromkeys(INPUTS, _native.Dtype.float32)
        sizes = {"batch": batch, "channels": 4, "positions": (1 << 18) // batch, "groups": 1}
        options = {"channels_last": layout == "NLC", "silu": False, "epsilon": EPSILON, "max_threads": 2}
        threads = _native.GroupNormPlan(**sizes, **options, **dtypes).forward(x.data_ptr(), 0, 0, y.data_ptr())
        assert as_bytes([y]) == as_bytes([nd.group_norm(x, 1, epsilon=EPSILON, data_format=layout)])
        return threads

    assert [threads_per_group(batch) for batch in (1, 2)] == [2, 1]


@either_layout
@pytest.mark.parametrize("activation", [None, "silu"])
def test_outputs_beyond_the_cache_match_small_ones(layout, activation):
    x, weight, bias, grad = tensors = operands(data(1, 16, 4096), "float32", layout)
    copies = 52
    large = results([x.tile([copies, 1, 1]), weight, bias, grad.tile([copies, 1, 1])], 2, layout, activation, ["x"])
    assert as_bytes(large) == [it * copies for it in as_bytes(results(tensors, 2, layout, activation, ["x"]))]
