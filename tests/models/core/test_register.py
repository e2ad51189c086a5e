import paddle
import pytest

import normdispatch as nd
from models.comparing import DTYPE_PAIRS, EPSILON, WIDTH, assert_patched_matches_stock, set_random_weight
from models.core.layers import Norm
from support.tensors import assert_close, normal, tensor, values


def normalised(x):
    x = x.astype("float32")
    return x * paddle.rsqrt((x * x).mean(-1, keepdim=True) + EPSILON)


def layer_class(forward, *parameters):
    """A new class for each test, since a registration lasts for the process."""

    def init(self):
        paddle.nn.Layer.__init__(self)
        self.variance_epsilon = EPSILON
        for name in parameters:
            initializer = paddle.nn.initializer.Uniform(0.5, 1.0)
            self.add_parameter(name, self.create_parameter([WIDTH], default_initializer=initializer))

    return type("Custom", (paddle.nn.Layer,), {"__init__": init, "forward": forward})


ROUNDINGS = {
    "once": lambda self, x: (normalised(x) * self.weight).astype(x.dtype),
    "input": lambda self, x: normalised(x).astype(x.dtype) * self.weight,
    "weight": lambda self, x: normalised(x).astype(self.weight.dtype) * self.weight,
}


# Paddle 3.0 truncates when it casts to float16, so there the formulas above are no reference for it.
@pytest.mark.parametrize(("x_dtype", "weight_dtype"), [pair for pair in DTYPE_PAIRS if "float16" not in pair])
@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_each_rounding_means_its_documented_formula(rounding, x_dtype, weight_dtype):
    layer = nd.register_rms_norm(layer_class(ROUNDINGS[rounding]), rounding=rounding)()
    set_random_weight(layer, weight_dtype)
    assert_patched_matches_stock(layer, x_dtype)


def test_other_names_a_bias_and_an_offset():
    cls = layer_class(lambda self, x: normalised(x) * (1 + self.gain) + self.shift, "gain", "shift")
    nd.register_rms_norm(cls, epsilon=EPSILON, weight="gain", bias="shift", weight_offset=1)
    assert_patched_matches_stock(cls(), "float32")


def test_a_class_without_a_weight():
    cls = nd.register_rms_norm(layer_class(lambda self, x: normalised(x)), weight=None)
    assert_patched_matches_stock(cls(), "float32")


@pytest.mark.parametrize(("rounding", "dtype"), [("once", "bfloat16"), ("input", "float32"), ("weight", "float32")])
def test_a_registered_layer_norm(rounding, dtype):
    cls = layer_class(
        lambda self, x: normalised(x - x.mean(-1, keepdim=True)) * self.weight + self.bias, "weight", "bias"
    )
    layer = nd.register_layer_norm(cls, rounding=rounding)()
    assert [record.description for record in nd.patch(layer).patched] == ["nd.layer_norm"]
    for x in (tensor(normal(3, WIDTH) + 1), tensor(normal(3, WIDTH) + 1, "bfloat16")):
        centred = values(x) - values(x).mean(-1, keepdims=True)
        expected = centred / (centred.var(-1, keepdims=True) + EPSILON) ** 0.5 * values(layer.weight)
        assert_close(y := layer(x), expected + values(layer.bias))
    assert y.dtype == getattr(paddle, dtype)
    assert nd.stats().calls["layer_norm", "cpu"] == 2


def test_a_wrong_description_runs_the_stock_code_with_one_warning():
    cls = nd.register_rms_norm(layer_class(lambda self, x: normalised(x) * (1 + self.weight), "weight"))
    layer, x = cls(), tensor(normal(3, WIDTH))
    expected = layer(x)
    assert "its stock code, because on a trial input it gave other values" in str(nd.patch(layer))
    with pytest.warns(nd.DispatchWarning, match="runs its stock code") as caught:
        results = [layer(x) for _ in range(3)]
    assert (len(caught), [it.tolist() for it in results]) == (1, [expected.tolist()] * 3)


def test_registering_a_skipped_subclass_gets_it_patched():
    class OnePlus(Norm):
        def forward(self, x):
            return self._norm(x).clip(-99, 99) * (1 + self.weight)

    assert len(nd.patch(OnePlus()).skipped) == 1
    nd.register_rms_norm(OnePlus, epsilon="eps", weight_offset=1.0)
    assert_patched_matches_stock(OnePlus(), "float32")


@pytest.mark.parametrize(
    ("parameters", "options", "reason"),
    [
        (["weight"], {"epsilon": "eps"}, "no number in the attribute 'eps'"),
        (["gain"], {}, "no one-dimensional tensor in the attribute 'weight'"),
        (["weight"], {"bias": "shift"}, "no one-dimensional tensor in the attribute 'shift'"),
        (["weight", "bias"], {}, "parameter 'bias' is neither the weight nor the bias"),
    ],
)
def test_an_instance_that_does_not_fit_its_description_is_skipped(parameters, options, reason):
    cls = nd.register_rms_norm(layer_class(lambda self, x: 2 * normalised(x), *parameters), **options)
    patch = nd.patch(cls())
    assert patch.patched == ()
    assert reason in patch.skipped[0].reason


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"cls": Norm()}, TypeError, "got an instance of Norm"),
        ({"cls": dict}, TypeError, "got the class dict"),
        ({"cls": layer_class(lambda self, x, residual=None: x)}, ValueError, "exactly one input"),
        ({"epsilon": None}, TypeError, "epsilon must be an attribute name or a number"),
        ({"epsilon": -1.0}, ValueError, "epsilon must not be negative"),
        ({"weight": 1}, TypeError, "weight must be an attribute name"),
        ({"bias": True}, TypeError, "bias must be an attribute name"),
        ({"rounding": "llama"}, ValueError, "'once', 'input', 'weight'"),
        ({"weight_offset": float("nan")}, ValueError, "weight_offset must be finite"),
        ({"weight": None, "weight_offset": 1.0}, ValueError, "weight_offset needs a weight"),
    ],
)
@pytest.mark.parametrize("register", [nd.register_rms_norm, nd.register_layer_norm])
def test_a_bad_description_is_refused(register, options, error, message):
    with pytest.raises(error, match=message):
        register(**{"cls": layer_class(ROUNDINGS["once"]), **options})
