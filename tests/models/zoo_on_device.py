"""What a child process does with the zoo on a plug-in device. Each function asserts against the CPU."""

import numpy as np
import paddle

import normdispatch as nd
from models import zoo
from models.accuracy import StockRun


def on(device, name):
    """The same weights everywhere, whatever the device's own random numbers are."""
    paddle.set_device("cpu")
    weights = {key: it.numpy() for key, it in zoo.build(name).state_dict().items()}
    paddle.set_device(device)
    model = zoo.build(name)
    model.set_state_dict(weights)
    return model


def is_stock_right(device, name):
    with paddle.no_grad():
        expected = zoo.ZOO[name].run(on("cpu", name), zoo.TINY).numpy()
        try:
            actual = zoo.ZOO[name].run(on(device, name), zoo.TINY).numpy()
        except (RuntimeError, ValueError, OSError):
            return False
    return np.allclose(actual, expected, atol=1e-4)


def assert_patched_matches_the_cpu(device, name):
    stock = StockRun(on("cpu", name), lambda model: zoo.output_and_gradients(name, model))
    tokens = zoo.generate(name, on("cpu", name)) if zoo.ZOO[name].generates else None
    model = on(device, name)
    assert nd.patch(model).skipped == ()
    nd.reset_stats()
    results = zoo.output_and_gradients(name, model)
    assert str(results["output"].place) == f"Place({device})"
    stock.assert_matches(results)
    # Where no fused kernel serves the device, an op's steps are counted in its place.
    assert {op.partition(".")[0] for op, _ in nd.stats().calls} >= {op.partition(".")[0] for op in zoo.ZOO[name].ops}
    if tokens is not None:
        np.testing.assert_array_equal(zoo.generate(name, model), tokens)


def assert_unpatched_matches_the_cpu(device, name):
    stock = StockRun(on("cpu", name), lambda model: zoo.output_and_gradients(name, model))
    tokens = zoo.generate(name, on("cpu", name)) if zoo.ZOO[name].generates else None
    with nd.enable():
        results = zoo.output_and_gradients(name, model := on(device, name))
        assert str(results["output"].place) == f"Place({device})"
        stock.assert_matches(results)
        if tokens is not None:
            np.testing.assert_array_equal(zoo.generate(name, model), tokens)
