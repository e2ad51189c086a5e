import numpy as np
import paddle

from normdispatch.dtypes import LARGEST, dtype_name, narrow, widen
from normdispatch.verify.tolerances import tolerance


def tensor(values, dtype="float32", trainable=False, place=None):
    result = paddle.to_tensor(narrow(np.asarray(values, np.float64), dtype), place=place)
    result.stop_gradient = not trainable
    return result


def values(result):
    return widen(result.numpy())


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def assert_close(result, expected, scale=None, rounded_to=None):
    """Within the project's tolerance for the result's dtype. `scale` defaults to the largest expected value."""
    expected = np.asarray(expected, np.float64)
    dtype = dtype_name(result.dtype)
    actual = values(result)
    assert actual.shape == expected.shape
    allowance = tolerance(dtype, rounded_to)
    scale = np.abs(expected).max(initial=0) if scale is None else np.reshape(scale, expected.shape)
    allowed = allowance.relative * scale + allowance.floor
    overflowed = (np.abs(expected) + allowed > LARGEST[dtype]) & (scale > 0) & (actual == np.copysign(np.inf, expected))
    with np.errstate(invalid="ignore"):
        right = (np.abs(actual - expected) <= allowed) | overflowed  # false for a NaN
    assert right.all(), f"{(~right).sum()} of {right.size} are wrong: {actual[~right][:4]} for {expected[~right][:4]}"
