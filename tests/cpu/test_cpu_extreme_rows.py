"""The kernels normalise any finite row."""

import numpy as np
import pytest

import normdispatch as nd
from normdispatch.dtypes import round_values
from support.extreme_rows import EXTREMES, NORMS, check_equal_huge_values, check_normalised
from support.tensors import assert_close, normal, tensor, values


@pytest.fixture(autouse=True)
def served_by_cpu():
    yield
    stats = nd.stats()
    assert {backend for _, backend in (*stats.calls, *stats.backward_calls)} == {"cpu"}
    assert not stats.fallbacks


@pytest.mark.parametrize("name", NORMS)
def test_huge_and_tiny_rows_in_both_directions(name, isa):
    for extreme in EXTREMES:
        check_normalised(name, *extreme)
        check_normalised(name, *extreme, rows=35, width=7)


@pytest.mark.parametrize("name", NORMS)
def test_four_huge_values(name):
    x = tensor(np.tile([-3e20, -1e20, 1e20, 3e20], (1, 4, 1)))
    y = NORMS[name](x, tensor(np.ones(4)), None, 1e-5)
    assert_close(y, np.tile([-3, -1, 1, 3], (1, 4, 1)) / 5**0.5)


@pytest.mark.parametrize("name", sorted(NORMS.keys() - {"rms_norm"}))
def test_equal_huge_values_give_the_bias(name, isa):
    check_equal_huge_values(name)


@pytest.mark.parametrize("name", NORMS)
def test_an_extreme_row_changes_no_bit_of_another(name, isa):
    x, weight = normal(1, 40, 40), tensor(normal(40))
    before = values(NORMS[name](tensor(x), weight, weight, 1e-5))
    x[0, 0] *= 1e25
    assert (values(NORMS[name](tensor(x), weight, weight, 1e-5))[0, 1:] == before[0, 1:]).all()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "norm",
    [
        lambda x, _: nd.add_rms_norm(x, x, epsilon=0.0)[0],
        lambda x, gate: nd.rms_norm(x, epsilon=0.0, gate=gate, round_to="bfloat16"),
        lambda x, _: nd.group_norm(x, 2, epsilon=0.0, activation="silu"),
        lambda x, _: nd.group_norm(x, 2, epsilon=0.0, activation="silu", data_format="NLC"),
    ],
    ids=["residual", "gate", "silu", "silu_last"],
)
def test_the_options_give_what_they_do_at_an_ordinary_size(norm, dtype):
    x, other = round_values(normal(3, 4, 40), dtype), tensor(normal(3, 4, 40, seed=1), dtype)
    usual, huge = tensor(x, dtype, True), tensor(x * 2.0**70, dtype, True)
    expected, y = norm(usual, other), norm(huge, other)
    expected.backward(other), y.backward(other)
    assert_close(y, values(expected))
    assert_close(huge.grad, values(usual.grad) * 2.0**-70)
