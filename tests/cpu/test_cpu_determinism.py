"""Results have the same bits however a call is split, tiled or stored."""

import numpy as np
import paddle
import pytest

import normdispatch as nd
from normdispatch.dtypes import FLOATS
from support.tensors import normal, tensor


def row_results(x, residual, grad, weight, bias):
    """Every result that has a row per input row, and then the two sums over rows."""
    x, weight, bias = (t.detach() for t in (x, weight, bias))
    x.stop_gradient = weight.stop_gradient = bias.stop_gradient = False
    y, total = nd.add_rms_norm(x, residual, weight, bias=bias)
    grads = paddle.grad([y, total], [x, weight, bias], [grad, residual])
    plain = nd.rms_norm(x, weight), nd.rms_norm(x, weight, round_to=x.dtype)
    return [t.numpy() for t in (*plain, y, total, *grads)]


def inputs(rows, width, dtype):
    shapes = [(rows, width)] * 3 + [(width,)] * 2
    return [tensor(normal(*shape, seed=seed), dtype) for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(4099, 128), (301, 2051)], ids=str)
def test_the_thread_count_changes_no_bit(isa, dtype, shape):
    tensors = inputs(*shape, dtype)
    runs = []
    for num_threads in (1, 2, 2, 3, 7):
        nd.configure(num_threads=num_threads)
        runs.append([result.tobytes() for result in row_results(*tensors)])
    assert all(run == runs[0] for run in runs)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("width", [32, 75, 576, 4096])
def test_a_row_does_not_depend_on_the_other_rows(isa, dtype, width):
    *data, weight, bias = inputs(53, width, dtype)
    together = row_results(*data, weight, bias)[:-2]
    for row in (0, 1, 18, 52):
        alone = row_results(*(t[row : row + 1].clone() for t in data), weight, bias)[:-2]
        assert [a.tobytes() for a in alone] == [a[row].tobytes() for a in together]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("width", [96, 1001])
def test_outputs_beyond_the_cache_match_small_ones(isa, dtype, width):
    nd.configure(num_threads=4)  # With fewer, a Skylake server keeps its stores in the cache.
    nd.configure(verify="off")
    *data, weight, bias = inputs(37, width, dtype)
    copies = (16 << 20) // data[0].numpy().nbytes
    small = row_results(*data, weight, bias)[:-2]
    large = row_results(*(paddle.to_tensor(np.tile(t.numpy(), (copies, 1))) for t in data), weight, bias)[:-2]
    for expected, actual in zip(small, large, strict=True):
        assert actual.tobytes() == expected.tobytes() * copies


def test_the_fused_residual_matches_normalising_its_total(isa):
    for dtype in FLOATS:
        x, residual, _, weight, _ = inputs(40, 576, dtype)
        y, total = nd.add_rms_norm(x, residual, weight)
        assert y.numpy().tobytes() == nd.rms_norm(total, weight).numpy().tobytes()
