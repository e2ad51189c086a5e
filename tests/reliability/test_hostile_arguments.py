"""No call may crash the process, or blame a kernel for a bad argument."""

import numpy as np
import paddle
import pytest

import normdispatch as nd
from support.hostile import CALLS
from support.processes import run_python
from support.tensors import assert_close, tensor


@pytest.mark.parametrize(
    ("backends", "thorough"),
    [
        ("cpu,composed", False),
        *(pytest.param(it, True, marks=pytest.mark.large) for it in ("cpu,composed", "composed")),
    ],
)
def test_every_call_returns_or_names_the_bad_argument(backends, thorough):
    source = f"import sys; from support.hostile import fuzz; sys.exit('\\n'.join(fuzz({thorough})) or 0)"
    result = run_python(source, check=False, NORMDISPATCH_BACKENDS=backends)
    assert result.returncode == 0, f"the last call was {result.stdout.splitlines()[-1:]}\n{result.stderr[-6000:]}"


@pytest.mark.parametrize(
    ("layer", "options", "name"),
    [
        (nd.nn.RMSNorm, {"normalized_shape": 4, "weight_attr": 0.5}, "weight_attr"),
        (nd.nn.RMSNorm, {"normalized_shape": 4, "weight_attr": "taken", "bias_attr": "taken"}, "bias_attr"),
        (nd.nn.RMSNorm, {"normalized_shape": 2**63}, "normalized_shape"),
        (nd.nn.BatchNorm, {"num_features": 2**63}, "num_features"),
    ],
)
def test_a_layer_names_the_argument_that_it_cannot_make_a_parameter_from(layer, options, name):
    with pytest.raises((TypeError, ValueError), match=name):
        layer(**options)


def test_every_op_and_layer_is_fuzzed():
    ops = {name for name in nd.__all__ if getattr(getattr(nd, name), "__module__", "").startswith("normdispatch.ops")}
    ops.remove("op")  # It takes a function, and tests/dispatch/test_user_ops.py tries its arguments.
    assert {*ops, *nd.nn.__all__, *nd.compat.__all__} == {it.__name__ for it, _, _ in CALLS} - {"device_of"}


@pytest.mark.parametrize("value", [1e39, 10**400], ids=["float", "integer"])
@pytest.mark.parametrize(
    ("function", "shapes", "option"),
    [
        (nd.rms_norm, [(2, 3)], "epsilon"),
        (nd.rms_norm, [(2, 3), (3,)], "weight_offset"),
        (nd.masked_softmax, [(2, 3)], "scale"),
        (nd.attention, [(1, 2, 1, 3)] * 3, "scale"),
        (nd.batch_norm, [(2, 3), (3,), (3,)], "epsilon"),
    ],
)
def test_an_option_beyond_float32_is_refused(function, shapes, option, value):
    with pytest.raises(ValueError, match=f"{option} must be (finite|within float32's range)"):
        function(*map(paddle.ones, shapes), **{option: value})


@pytest.mark.parametrize("backend", ["cpu", "composed"])
def test_a_float64_call_takes_options_beyond_float32(backend):
    x, one = tensor([[3e150, 4e150]], "float64"), tensor([1, 1], "float64")
    with nd.use_backends(backend):
        assert_close(nd.rms_norm(x, one, 12.5e300, weight_offset=1e100), [[0.6e100, 0.8e100]])
        assert_close(
            nd.masked_softmax(tensor([[0, 1e-100]], "float64"), scale=1e100), [[1 / (1 + np.e), 1 / (1 + 1 / np.e)]]
        )
        assert_close(nd.batch_norm(x, 0 * one, one, epsilon=1e300), [[3, 4]])


@pytest.mark.parametrize("backend", ["cpu", "composed"])
@pytest.mark.parametrize("norm", [nd.rms_norm, nd.layer_norm])
def test_no_kernel_is_blamed_when_the_weight_offset_overflows_a_gradient(backend, norm):
    nd.configure(strict=True)
    x = tensor(np.arange(24).reshape(6, 4), trainable=True)
    with nd.use_backends(backend):
        norm(x, paddle.ones([4]), weight_offset=3e38).sum().backward()
    assert nd.stats().backward_calls[norm.__name__, backend] == 1


def test_running_statistics_whose_channels_share_memory_are_refused():
    mean, variance = paddle.zeros([3]), paddle.ones([1]).as_strided([3], [0])
    with pytest.raises(ValueError, match="must not be expanded"):
        nd.batch_norm(paddle.ones([4, 3]), mean, variance, training=True)
    assert (mean.tolist(), variance.tolist()) == ([0] * 3, [1] * 3)
