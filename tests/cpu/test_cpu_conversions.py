"""Every half-precision value, and every boundary between two of them, bit for bit."""

import numpy as np
import paddle
import pytest

import normdispatch as nd
from normdispatch.dtypes import round_values, widen
from support.tensors import tensor, values

pytestmark = pytest.mark.parametrize("dtype", ["float16", "bfloat16"])


def every_value(dtype):
    return np.arange(1 << 16, dtype=np.uint16).view(np.float16 if dtype == "float16" else np.uint16)


def rounding_boundaries(dtype):
    """Float32s at, just below and just above each value and each tie; NaNs of the extreme payloads too."""
    dropped_bits = 13 if dtype == "float16" else 16
    ties_and_values = np.arange(1 << (33 - dropped_bits), dtype=np.uint32) << (dropped_bits - 1)
    return np.concatenate([ties_and_values - 1, ties_and_values, ties_and_values + 1]).view(np.float32)


def assert_same(result, expected):
    actual = values(result)
    np.testing.assert_array_equal(actual, np.broadcast_to(expected, actual.shape))


def through_weight(stored, x_dtype, out_dtype, rows=1):
    """A row of ones normalises to ones, so the result is the weight, converted."""
    ones = tensor(np.ones((rows, stored.size)), x_dtype)
    return nd.rms_norm(ones, paddle.to_tensor(stored), 0.0, out_dtype=out_dtype)


def test_widening(isa, dtype):
    stored = every_value(dtype)
    assert_same(through_weight(stored, "float32", "float32"), widen(stored))


def test_narrowing(isa, dtype):
    stored = rounding_boundaries(dtype)
    assert_same(through_weight(stored, "float32", dtype), round_values(widen(stored), dtype))


def test_narrowing_over_many_rows(isa, dtype):
    stored = rounding_boundaries(dtype)[: 3 << 17]
    assert_same(through_weight(stored, dtype, dtype, rows=16), round_values(widen(stored), dtype))


def test_the_total_is_rounded_to_nearest_even(isa, dtype):
    x = every_value(dtype).reshape(-1, 64)
    residual = np.roll(x, 1)  # neighbours, whose sums are mostly ties
    _, total = nd.add_rms_norm(paddle.to_tensor(x), paddle.to_tensor(residual))
    with np.errstate(invalid="ignore"):
        assert_same(total, round_values(widen(x) + widen(residual), dtype))


def test_round_to_rounds_to_nearest_even(isa, dtype):
    boundaries = widen(rounding_boundaries(dtype))
    small = boundaries[(np.abs(boundaries) >= 2.0**-100) & (np.abs(boundaries) <= 2.0**-13)]
    # Beside an epsilon of 1 these squares vanish in float32, so the normalised value is exactly x.
    result = nd.rms_norm(tensor(small.reshape(-1, 1)), epsilon=1.0, round_to=dtype)
    assert_same(result, round_values(small, dtype).reshape(-1, 1))
