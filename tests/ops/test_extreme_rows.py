"""A path that cannot normalise a row gives NaN, and the guard does not blame it for that."""

import numpy as np
import pytest

import normdispatch as nd
from support.extreme_rows import EXTREMES, NORMS, check_nan
from support.tensors import tensor, values


@pytest.mark.parametrize("name", NORMS)
def test_composed_gives_nan_and_never_zeros(name):
    with nd.use_backends("composed"):
        for extreme in EXTREMES:
            check_nan(name, *extreme)
    assert not nd.stats().fallbacks


def test_a_running_variance_that_overflowed_gives_nan(backend):
    y = values(nd.batch_norm(tensor(np.ones((3, 2))), tensor([0, 0]), tensor([np.inf, 1])))
    assert (np.isnan(y) == [True, False]).all()
    assert ("batch_norm.normalise", backend) in nd.stats().calls
