"""The plans keep a float64 call's options as doubles. In float32, these values would be infinite or zero."""

import numpy as np
import pytest

from normdispatch_cpu import _native
from support.tensors import assert_close, normal, tensor

FLOAT64 = _native.Dtype.float64
SHAPE = ROWS, WIDTH = 5, 37

pytestmark = pytest.mark.parametrize("option", [1e300, 1e-300])


def run(method, *arguments):
    method(*(it.ctypes.data if isinstance(it, np.ndarray) else it for it in arguments))


def assert_matches(result, expected):
    """Both are brought near 1 first, since a tolerance for tiny values would pass a result of zero."""
    size = np.abs(expected).max()
    assert_close(tensor(result / size, "float64"), expected / size, scale=np.ones(expected.shape))


def rms_norm_plan(epsilon, weight_offset):
    dtypes = {**dict.fromkeys(("x", "y", "weight"), FLOAT64), **dict.fromkeys(("bias", "residual", "round_to"))}
    options = {"epsilon": epsilon, "weight_offset": weight_offset, "max_threads": 1}
    return _native.RmsNormPlan(rows=ROWS, width=WIDTH, **dtypes, **options)


def test_rms_norms_epsilon(isa, option):
    h, grad, weight = normal(*SHAPE), normal(*SHAPE, seed=1), np.ones(WIDTH)
    x, y, dx = h * option**0.5, np.empty(SHAPE), np.empty(SHAPE)
    plan = rms_norm_plan(option, 0.0)
    run(plan.forward, x, weight, 0, 0, y, 0)
    run(plan.backward, grad, x, weight, 0, dx, 0, 0)
    r = ((h * h).mean(1, keepdims=True) + 1) ** -0.5
    assert_matches(y, h * r)
    assert_matches(dx, r * (grad - h * r * (grad * h * r).mean(1, keepdims=True)) / option**0.5)


def test_rms_norms_weight_offset(isa, option):
    x, grad, weight = normal(*SHAPE), normal(*SHAPE, seed=1), np.zeros(WIDTH)
    y, dx = np.empty(SHAPE), np.empty(SHAPE)
    plan = rms_norm_plan(0.0, option)
    run(plan.forward, x, weight, 0, 0, y, 0)
    run(plan.backward, grad, x, weight, 0, dx, 0, 0)
    r = (x * x).mean(1, keepdims=True) ** -0.5
    assert_matches(y, x * r * option)
    assert_matches(dx, r * (grad - x * r * (grad * x * r).mean(1, keepdims=True)) * option)


def test_softmaxs_scale(isa, option):
    logits, grad, y, dscores = normal(*SHAPE), normal(*SHAPE, seed=1), np.empty(SHAPE), np.empty(SHAPE)
    masks = dict.fromkeys(("mask", "added", "padding"))
    plan = _native.MaskPlan(shape=SHAPE, dtype=FLOAT64, **masks, causal=False, scale=option, max_threads=1)
    run(plan.softmax_forward, logits / option, 0, 0, y)
    run(plan.softmax_backward, grad, y, dscores, 0)
    expected = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    assert_matches(y, expected)
    assert_matches(dscores, expected * (grad - (grad * expected).sum(1, keepdims=True)) * option)


def test_batch_norms_epsilon(isa, option):
    h, grad = normal(*SHAPE), normal(*SHAPE, seed=1)
    x, y, dx = h * option**0.5, np.empty(SHAPE), np.empty(SHAPE)
    mean, variance, dweight, dbias = np.empty((4, WIDTH))
    dtypes = dict.fromkeys(("x", "mean", "variance", "weight", "bias", "dweight", "dbias"), FLOAT64)
    plan = _native.BatchNormPlan(outer=ROWS, channels=WIDTH, inner=1, **dtypes, max_threads=1)
    run(plan.training, x, 0, 0, option, y, mean, variance)
    run(plan.training_backward, x, grad, mean, variance, 0, option, dx, dweight, dbias)
    r = (h.var(0) + 1) ** -0.5
    n = (h - h.mean(0)) * r
    assert_matches(y, n)
    assert_matches(dx, r * (grad - grad.mean(0) - n * (grad * n).mean(0)) / option**0.5)
