"""The batch norm kernels of each instruction set that the machine has, against the float64 reference."""

import math

import numpy as np
import paddle
import pytest

import normdispatch as nd
from normdispatch.dtypes import FLOATS, compute_dtype, round_values
from normdispatch.ops.batch_norm.cases import CASES, Case
from normdispatch.testing.run import run_case
from normdispatch.testing.suites import case_name
from normdispatch_cpu import _native
from support.batch_norm import STEPS
from support.tensors import assert_close, normal, tensor, values

# Long planes, short planes, planes below a pack, and wide and narrow rows; each spans several tiles.
TILED_SHAPES = [(1, 3, 140_001), (170, 61, 49), (600, 250, 3), (530, 2100), (300_001, 3)]
# In float32 and bfloat16, it is taken in blocks of a few channels, and the last block is a smaller one.
BLOCKED_SHAPE = (3, 1361, 2080)


@pytest.fixture(autouse=True)
def steps_on_cpu(cpu_backend_only):
    """Only the update of half-precision running statistics may go to the composed backend."""
    nd.configure(verify="off")
    with nd.use_backends("cpu", "composed"):
        yield
    assert not step_calls("composed")
    assert ("batch_norm.training", "composed") not in nd.stats().backward_calls


def step_calls(backend):
    return {op: count for (op, served_by), count in nd.stats().calls.items() if op in STEPS and served_by == backend}


def train(x, grad):
    """The mean, the variance, y and the three gradients."""
    channels, dtype = x.shape[1], "float64" if x.dtype == paddle.float64 else "float32"
    mean, variance = (tensor(np.zeros(channels), dtype) for _ in range(2))
    weight, bias = (tensor(np.full(channels, value), dtype, trainable=True) for value in (1.5, 0.25))
    x.stop_gradient = False
    y = nd.batch_norm(x, mean, variance, weight, bias, training=True, momentum=0.0)
    return [mean, variance, y, *paddle.grad([y], [x, weight, bias], [grad])]


def bits(results):
    return [result.numpy().tobytes() for result in results]


def test_training_is_fused_and_the_steps_serve_where_it_is_off():
    run_case(Case("plain", (4, 3, 5), "float32"))
    assert nd.stats().calls == {("batch_norm.training", "cpu"): 1, ("batch_norm.running", "cpu"): 1}
    assert nd.stats().backward_calls == {("batch_norm.training", "cpu"): 1}
    nd.configure(disable="cpu:batch_norm.training")
    run_case(Case("plain", (4, 3, 5), "float32"))
    assert step_calls("cpu") == dict.fromkeys(STEPS, 1)


@pytest.mark.parametrize("case", CASES, ids=case_name)
def test_case(isa, case):
    nd.configure(verify="first")
    run_case(case)


@pytest.mark.parametrize(("dtype", "parameter_dtype"), [("float32", "float64"), ("float64", "float32")])
def test_float64_among_other_dtypes_is_refused_with_a_reason(dtype, parameter_dtype):
    with nd.use_backends("cpu"), pytest.raises(nd.NoKernelError, match="float64 is mixed"):
        run_case(Case("mixed", (4, 3, 5), dtype, training=False, parameter_dtype=parameter_dtype))


@pytest.mark.parametrize("dtype", FLOATS)
def test_every_tail_length(isa, dtype):
    for length in [*range(1, 35), 49, 63, 65, 257, 513, 1025]:
        run_case(Case("planes", (11, 3, length), dtype))
        run_case(Case("columns", (203, length), dtype))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("shape", TILED_SHAPES, ids=str)
def test_shapes_of_several_tiles(isa, shape, dtype):
    run_case(Case("tiled", shape, dtype))


@pytest.fixture
def blocks(monkeypatch):
    """For each direction, the numbers of blocks of channels that the native plan has said that it took."""
    counts = {"training": set(), "training_backward": set()}
    for name, found in counts.items():
        run = getattr(_native.BatchNormPlan, name)
        monkeypatch.setattr(_native.BatchNormPlan, name, lambda *it, run=run, found=found: found.add(run(*it)))
    return counts


def test_a_tensor_within_the_cache_is_one_block(blocks):
    run_case(Case("whole", (3, 101, 2080), "float32"))
    assert blocks == {"training": {1}, "training_backward": {1}}


@pytest.mark.parametrize(("dtype", "channels_per_block"), [("float32", 6), ("bfloat16", 11)])  # 128 KiB, rounded up
def test_a_tensor_beyond_the_cache_goes_by_blocks_of_channels_on_any_number_of_threads(
    blocks, dtype, channels_per_block
):
    run_case(Case("blocked", BLOCKED_SHAPE, dtype))
    x, grad = (tensor(normal(*BLOCKED_SHAPE, seed=seed), dtype) for seed in range(2))
    nd.configure(num_threads=1)
    alone = bits(train(x, grad))
    nd.configure(num_threads=3)
    assert bits(train(x, grad)) == alone
    count = math.ceil(BLOCKED_SHAPE[1] / channels_per_block)
    assert blocks == {"training": {count}, "training_backward": {count}}


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
@pytest.mark.parametrize("shape", [(3, 181, 2080), (70, 16, 2080)], ids=str)
def test_the_cache_decides_on_blocks_and_they_change_no_bit(isa, blocks, shape, dtype):
    nd.configure(verify="off")
    x, grad = (tensor(normal(*shape, seed=seed), dtype) for seed in range(2))
    _native.set_cache_sizes(1 << 20, 1 << 30)
    whole = bits(train(x, grad))
    assert blocks == {"training": {1}, "training_backward": {1}}
    _native.set_cache_sizes(1 << 20, 1 << 20)
    assert bits(train(x, grad)) == whole
    assert all(max(counts) >= 16 for counts in blocks.values())


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("outliers", [0, 1, 40])
@pytest.mark.parametrize("shape", [(1, 2, 1 << 20), (20_000, 2, 49), (1 << 20, 2)], ids=str)
def test_moments_survive_a_large_mean_and_leading_outliers(isa, shape, outliers, dtype):
    channels = round_values(1e4 + normal(2, np.prod(shape) // 2), dtype)
    channels[:, :outliers] = -1e6
    x = tensor(np.moveaxis(channels.reshape(2, shape[0], *shape[2:]), 0, 1).copy(), dtype)
    mean, variance, *_ = train(x, paddle.ones_like(x))
    assert_close(mean, channels.mean(1))
    assert_close(variance, channels.var(1))


def test_moments_survive_a_sample_that_misleads(isa):
    planes = round_values(1e4 + normal(1, 1, 60_000), "float32")
    planes[..., 29_980:30_020] = 0
    x = tensor(planes)
    assert_close(train(x, paddle.ones_like(x))[1], [planes.var()])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", [(1, 2, 1_500_000), (1_500_000, 2)], ids=str)
def test_constant_channels_have_no_variance_and_their_sums_do_not_drift(isa, shape, dtype):
    mean, variance, *_, dbias = train(paddle.full(shape, 1234.567, dtype), paddle.full(shape, 0.1, dtype))
    assert_close(mean, [1234.567] * 2)
    assert not values(variance).any()
    assert_close(dbias, [150_000] * 2)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(9, 7, 49), (9, 7, 3), (300, 7)], ids=str)
def test_nan_and_infinity_stay_in_their_channels(isa, shape, dtype):
    x, grad = normal(*shape), normal(*shape, seed=1)
    x[0, 2], x[-1, 4], grad[3, 2], grad[3, 4] = np.nan, np.inf, np.inf, np.nan
    for result in map(values, train(tensor(x, dtype), tensor(grad, dtype))):
        by_channel = result[:, None] if result.ndim == 1 else np.moveaxis(result, 1, 0).reshape(7, -1)
        assert np.flatnonzero(~np.isfinite(by_channel).all(1)).tolist() == [2, 4]


def test_the_input_gradient_under_global_statistics_ignores_x(isa):
    x = tensor(np.full((4, 3, 49), np.nan), trainable=True)
    nd.batch_norm(x, paddle.zeros([3]), paddle.full([3], 4.0), epsilon=0.0).backward(paddle.ones_like(x))
    assert (values(x.grad) == 0.5).all()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(5, 3, 49), (5, 3, 3), (203, 3), (19, 75)], ids=str)
def test_misaligned_views_give_the_same_bits_and_ignore_their_neighbours(isa, shape, dtype):
    def view(array, offset):
        padded = np.concatenate([np.full(offset, np.nan), array.ravel(), np.full(64, np.nan)])
        result = tensor(padded, dtype)[offset : offset + array.size].reshape(shape)
        assert (result.data_ptr() % 16 == 0) == (offset == 0)
        return result

    def results(offset):
        return bits(train(*(view(normal(*shape, seed=seed), offset) for seed in range(2))))

    assert results(1) == results(3) == results(0)


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
@pytest.mark.parametrize("shape", TILED_SHAPES, ids=str)
def test_the_thread_count_changes_no_bit(isa, shape, dtype):
    x, grad = (tensor(normal(*shape, seed=seed), dtype) for seed in range(2))
    runs = []
    for num_threads in (1, 2, 2, 3, 7):
        nd.configure(num_threads=num_threads)
        runs.append(bits(train(x, grad)))
    assert all(run == runs[0] for run in runs)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(3, 5, 49), (37, 3)], ids=str)
def test_outputs_beyond_the_cache_match_small_ones(isa, shape, dtype):
    nd.configure(num_threads=4)  # With fewer, a Skylake server keeps its stores in the cache.
    statistics = [tensor(1 + normal(shape[1], seed=seed) ** 2, compute_dtype(dtype)) for seed in range(2)]
    small = tensor(normal(*shape), dtype)
    copies = (13 << 20) // small.numpy().nbytes
    large = paddle.to_tensor(np.tile(small.numpy(), (copies, *[1] * (len(shape) - 1))))
    expected, actual = bits(nd.batch_norm(x, *statistics) for x in (small, large))
    assert actual == expected * copies
