"""Judge a whole model by its distance from a float64 run.

A model's rounding error grows with its depth and depends on the processor's order of summation, so one op's tolerance
does not fit it. The stock model's own error, measured on the same machine, does.
"""

import contextlib
import copy
from unittest import mock

import numpy as np
import paddle

from normdispatch.dispatch.settings import scope
from normdispatch.verify.tolerances import tolerance

# Two sound runs are two draws of the same rounding noise, so one may be a few times further off than the other.
# The largest ratio in 7,000 tensors, over many seeds and three choices of instruction set, was 2.5.
ERROR_RATIO = 4
# The stock run of a small tensor can be exact by chance, so its error counts as at least this share of the values.
LEAST_ERROR = float(np.finfo(np.float32).eps)


def _widened(function):
    def widen(value):
        is_float32 = isinstance(value, (str, paddle.dtype)) and value in ("float32", paddle.float32)
        return "float64" if is_float32 else value

    def call(*arguments, **keywords):
        if scope().make_plan:  # A substitution's trial is no part of the model's run.
            return function(*arguments, **keywords)
        return function(*map(widen, arguments), **{name: widen(value) for name, value in keywords.items()})

    return call


@contextlib.contextmanager
def _float32_means_float64():
    """Model libraries cast to float32 for norms, softmaxes and losses, whatever the dtype of the model."""
    functions = {
        paddle.Tensor: ("astype", "cast"),
        paddle: ("arange", "cast", "to_tensor"),
        paddle.nn.functional: ("softmax",),
    }
    with contextlib.ExitStack() as stack:
        for owner, names in functions.items():
            for name in names:
                stack.enter_context(mock.patch.object(owner, name, _widened(getattr(owner, name))))
        # Masks hold the dtype's lowest value. That of float64 turns into -inf on its way, and a padded row into NaN.
        stack.enter_context(mock.patch.object(paddle, "finfo", return_value=paddle.finfo(paddle.float32)))
        yield


def _is_exact(buffer):
    return buffer is not None and not buffer.is_floating_point()


def run_in_float64(model, run):
    """Return `run` of a float64 copy of the model. `run` gets float64 inputs from `.astype("float32")`."""
    wide = copy.deepcopy(model)
    exact = [(layer, dict(layer._buffers)) for layer in wide.sublayers(include_self=True)]
    exact = [(layer, {name: it.clone() for name, it in buffers.items() if _is_exact(it)}) for layer, buffers in exact]
    wide.to(dtype="float64")
    for layer, buffers in exact:
        layer._buffers.update(buffers)  # `to` converts masks and positions too.
        # `to` misses tensors that are plain attributes, such as rotary frequencies.
        for name, value in vars(layer).items():
            if isinstance(value, paddle.Tensor) and value.dtype == paddle.float32:
                vars(layer)[name] = value.astype("float64")
    with _float32_means_float64():
        return run(wide)


def assert_as_accurate(actual, stock, exact, name="the result"):
    """The array `actual` must be about as close to `exact` as `stock` is."""
    assert actual.shape == stock.shape == exact.shape, name
    scale = np.abs(exact).max()
    error, stock_error = np.abs(actual - exact).max(), np.abs(stock - exact).max()
    # A float64 run that computed something else would let anything pass.
    assert stock_error <= tolerance("float32").guard * scale, f"the stock and float64 runs disagree on {name}"
    allowed = ERROR_RATIO * max(stock_error, LEAST_ERROR * scale)
    assert error <= allowed, f"{name} is off by {error:.3g}, and in the stock model by {stock_error:.3g}"


class StockRun:
    """The results of `run(model)` on copies of a stock model, in float32 and in float64.

    `run` returns a tensor, or a dictionary of tensors.
    """

    def __init__(self, model, run):
        self._stock = _named(run(copy.deepcopy(model)))
        self._exact = _named(run_in_float64(model, run))

    def assert_matches(self, results):
        results = _named(results)
        assert results.keys() == self._stock.keys()
        for name, actual in results.items():
            stock, exact = self._stock[name], self._exact[name]
            assert (actual.dtype, exact.dtype) == (stock.dtype, np.float64), name
            assert_as_accurate(actual, stock, exact, name)


def _named(results):
    tensors = results if isinstance(results, dict) else {"the result": results}
    return {name: tensor.numpy() for name, tensor in tensors.items()}
