import numpy as np

import normdispatch as nd
from normdispatch.dispatch.dtypes import compute_dtype, round_values
from normdispatch.ops.batch_norm import reference
from normdispatch.ops.estimates import Estimate
from support.tensors import assert_close, normal, tensor, values

STEPS = [f"batch_norm.{step}" for step in ("moments", "normalise", "sums", "input_gradient")]


def expected_results(arrays, grad, training=True, epsilon=1e-5, momentum=0.9):
    """Estimates for y, the running statistics and each gradient. `x` and `grad` are [values, channels]."""
    x, weight, bias = arrays["x"], arrays.get("weight", np.ones(1)), arrays.get("bias", np.zeros(1))
    old = arrays["running_mean"], arrays["running_var"]
    results = {"running_mean": Estimate(old[0], 0 * old[0]), "running_var": Estimate(old[1], 0 * old[1])}
    mean, variance = old
    if training:
        batch = reference.moments([x])
        mean, variance = (estimate.value for estimate in batch)
        for name, before, new in zip(results.copy(), old, batch, strict=True):
            results[name] = Estimate(*(reference.running(before, part, momentum)[i] for i, part in enumerate(new)))
    n = reference.normalised(x, mean, variance, epsilon)
    if training:  # the mean that a kernel subtracts has an error of its own, in proportion to the spread
        n = Estimate(n.value, n.scale + 1)
    dweight, dbias = reference.sums([(n, grad)], x.shape[1])
    share = training / len(x)
    factor = weight / np.sqrt(variance + epsilon)
    dx = reference.input_gradient(n, grad, factor, dweight.value * share, dbias.value * share)
    inherited = np.abs(factor) * (dbias.scale + n.scale * dweight.scale) * share
    dx = Estimate(dx.value, dx.scale + inherited)
    return results | {"y": reference.normalise(n, weight, bias), "x": dx, "weight": dweight, "bias": dbias}


def check_case(case, place=None, function=nd.batch_norm):
    """Run one of ops.batch_norm.cases.CASES in both directions against the float64 reference."""
    arrays = case.arrays()
    trainable = [name for name in arrays if name in ("x", "weight", "bias") and name not in case.frozen]
    inputs = {name: tensor(array, case.dtypes[name], name in trainable, place) for name, array in arrays.items()}
    y = function(**inputs, training=case.training, data_format="NHWC" if case.channels_last else "NCHW")
    grad = round_values(normal(*arrays["x"].shape, seed=1), case.dtype)
    assert y.stop_gradient == (not trainable)
    if trainable:
        y.backward(tensor(grad, case.dtype, place=place))

    axis = -1 if case.channels_last else 1
    moved = np.moveaxis(grad, axis, -1).shape
    columns = [np.moveaxis(array, axis, -1).reshape(-1, case.shape[1]) for array in (arrays["x"], grad)]
    expected = expected_results({**arrays, "x": columns[0]}, columns[1], case.training)
    results = {"y": y, "running_mean": inputs["running_mean"], "running_var": inputs["running_var"]}
    for name, result in (results | {name: inputs[name].grad for name in trainable}).items():
        like = inputs["x" if name == "y" else name]
        assert (result.dtype, str(result.place)) == (like.dtype, str(like.place)), name
        parts = [np.moveaxis(part.reshape(moved), -1, axis) if name in ("x", "y") else part for part in expected[name]]
        assert_close(result, *parts, compute_dtype(case.dtype))
    assert all(given.grad is None for name, given in inputs.items() if name not in trainable)
    assert all((values(inputs[name]) == arrays[name]).all() for name in ("x", "weight", "bias") if name in inputs)
