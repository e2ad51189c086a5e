"""Building and running predictors as users do."""

import contextlib
import warnings

import numpy as np
import paddle
import pytest

import normdispatch as nd
from inference.saved_models import MODELS
from normdispatch.verify.tolerances import tolerance

# The faults are those of one release. Right results are asserted on all.
with_the_faults = pytest.mark.skipif(not paddle.__version__.startswith("3.3."), reason="it needs Paddle 3.3's faults")


def config_of(path, suffix=".json"):
    config = paddle.inference.Config(f"{path}{suffix}", f"{path}.pdiparams")
    config.enable_mkldnn()
    config.disable_glog_info()
    return config


def predict(predictor, x):
    predictor.get_input_handle("x").copy_from_cpu(x)
    predictor.run()
    return predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()


def assert_right(name, actual, x):
    expected = MODELS[name].formula(x.astype(np.float64))
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance("float32").guard * np.abs(expected).max())


def check(name, predictor, x=None):
    x = MODELS[name].x if x is None else x
    assert_right(name, predict(predictor, x), x)


@contextlib.contextmanager
def our_warnings():
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(it.message) for it in caught if it.category is nd.DispatchWarning]
