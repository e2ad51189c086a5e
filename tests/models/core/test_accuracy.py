"""The comparison that the tests of whole models rely on can fail, and does so for the right reasons."""

import numpy as np
import paddle
import pytest

import normdispatch as nd
from models.accuracy import StockRun, assert_as_accurate, run_in_float64
from models.core.layers import Model, Norm, output, sample


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("index", range(Model.NORMS))
def test_one_norm_that_is_off_by_a_thousandth_is_caught(index, seed):
    paddle.seed(seed)
    model = Model()
    stock = StockRun(model, output)
    nd.patch(model)
    stock.assert_matches(output(model))
    norm = [layer for layer in model.sublayers() if isinstance(layer, Norm)][index]
    norm.weight.set_value(norm.weight * 1.001)
    with pytest.raises(AssertionError, match="is off by"):
        stock.assert_matches(output(model))


def test_the_float64_run_ignores_a_layers_own_cast_to_float32():
    norm = Norm()
    x, weight = sample().numpy().astype("float64"), norm.weight.numpy()
    expected = x / np.sqrt((x * x).mean(-1, keepdims=True) + norm.eps) * weight
    np.testing.assert_allclose(run_in_float64(norm, output).numpy(), expected, rtol=1e-13)


def test_a_nan_is_caught():
    with pytest.raises(AssertionError, match="is off by nan"):
        assert_as_accurate(np.array([1, np.nan]), np.ones(2), np.ones(2))


def test_a_float64_run_that_computed_something_else_is_caught():
    with pytest.raises(AssertionError, match="runs disagree"):
        assert_as_accurate(np.ones(2), np.ones(2), np.full(2, 1.01))
