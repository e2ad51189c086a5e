"""No call may crash the process, or blame a kernel for a bad argument."""

import paddle
import pytest

import normdispatch as nd
from support.hostile import CALLS
from support.processes import run_python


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


@pytest.mark.xfail(reason="the message names no argument", raises=AssertionError, strict=True)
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
    assert {*ops, *nd.nn.__all__, *nd.compat.__all__} == {it.__name__ for it, _, _ in CALLS} - {"checked_device_of"}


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


def test_running_statistics_whose_channels_share_memory_are_refused():
    mean, variance = paddle.zeros([3]), paddle.ones([1]).as_strided([3], [0])
    with pytest.raises(ValueError, match="must not be expanded"):
        nd.batch_norm(paddle.ones([4, 3]), mean, variance, training=True)
    assert (mean.tolist(), variance.tolist()) == ([0] * 3, [1] * 3)
