import inspect

import numpy as np
import paddle
import pytest

import normdispatch as nd
from normdispatch.dtypes import round_values
from support.tensors import assert_close, normal, tensor, values

pytestmark = pytest.mark.usefixtures("backend")


def test_the_arguments_are_paddles():
    stock = paddle.incubate.nn.functional.fused_rms_norm
    assert list(inspect.signature(nd.compat.fused_rms_norm).parameters) == list(inspect.signature(stock).parameters)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("addends", [(), ("bias",), ("residual",), ("residual", "bias")], ids="+".join)
@pytest.mark.parametrize("axis", [1, 2])
def test_addends_come_before_the_norm_and_are_rounded_in_turn(dtype, addends, axis):
    shape = (2, 3, 8)
    width = int(np.prod(shape[axis:]))
    shapes = {"x": shape, "residual": shape, "bias": (width,), "norm_weight": (width,), "norm_bias": (width,)}
    arrays = {name: round_values(normal(*size, seed=i), dtype) for i, (name, size) in enumerate(shapes.items())}
    given = {name: tensor(arrays[name], dtype) for name in ("x", "norm_weight", "norm_bias", *addends)}
    out, total = nd.compat.fused_rms_norm(**given, epsilon=1e-5, begin_norm_axis=axis)

    h = arrays["x"].reshape(-1, width)
    for name in addends:
        h = round_values(h + arrays[name].reshape(-1, width), dtype)
    y = h / np.sqrt((h * h).mean(-1, keepdims=True) + 1e-5) * arrays["norm_weight"] + arrays["norm_bias"]
    assert out.dtype == given["x"].dtype
    assert_close(out, y.reshape(shape))
    if "residual" in addends:
        assert (values(total) == h.reshape(shape)).all()
    else:
        assert total is None


@pytest.mark.parametrize("trainable", ["x", "residual", "bias", "norm_weight", "norm_bias"])
def test_any_one_input_trains_while_the_rest_are_frozen(trainable):
    def gradient(function):
        shapes = {"x": (3, 8), "residual": (3, 8), "bias": (8,), "norm_weight": (8,), "norm_bias": (8,)}
        given = {n: tensor(normal(*s, seed=i), "float64", n == trainable) for i, (n, s) in enumerate(shapes.items())}
        out, total = function(**given, epsilon=0.5)
        (out * out + total * total).sum().backward()
        return given[trainable].grad

    def ordinary(x, residual, bias, norm_weight, norm_bias, epsilon):
        h = x + residual + bias
        return h * paddle.rsqrt((h * h).mean(-1, keepdim=True) + epsilon) * norm_weight + norm_bias, h

    assert_close(gradient(nd.compat.fused_rms_norm), values(gradient(ordinary)))


def quantised(targets, max_bound, min_bound, round_type=0):
    """Ones are normalised to ones, and max_bound * scale is exactly 1, so the weight is what gets quantised."""
    x = paddle.ones([1, len(targets)])
    scale = float(np.float32(1) / np.float32(max_bound))
    assert np.float32(max_bound) * np.float32(scale) == 1
    return nd.compat.fused_rms_norm(
        x, tensor(targets), None, 0.0, 1, None, None, scale, round_type, max_bound, min_bound
    )


@pytest.mark.parametrize(
    ("round_type", "expected"),
    [(0, [0, 2, 2, 0, -2, -2, 1, 0, 127, -100]), (1, [1, 2, 3, -1, -2, -3, 1, 0, 127, -100])],
)
def test_int8_rounds_ties_by_the_round_type_and_clips(round_type, expected):
    out, _ = quantised([0.5, 1.5, 2.5, -0.5, -1.5, -2.5, 0.51, 0.49999997, 300, -300], 127, -100, round_type)
    assert out.dtype == paddle.int8
    assert out.tolist() == [expected]


def test_fp8_clips_and_casts_without_rounding_to_integers():
    out, _ = quantised([0.3, 1.0625, 1.1875, 1000, -1000], 448, -448)
    assert out.dtype == paddle.float8_e4m3fn
    assert out.astype("float32").tolist() == [[0.3125, 1.0, 1.25, 448, -448]]


def test_quantisation_multiplies_the_unrounded_result_by_the_scale():
    x, weight = tensor([[3, 4]], "bfloat16"), tensor([3, 3], "bfloat16")
    options = {"quant_scale": 0.2914, "quant_max_bound": 127, "quant_min_bound": -127}
    # 37.0078 * 3.39411 is 125.61; from y in bfloat16, 3.390625, it would be 125.48.
    assert nd.compat.fused_rms_norm(x, weight, None, 1e-6, **options)[0].tolist() == [[94, 126]]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"quant_max_bound": 100}, "quant_max_bound must be 127"),
        ({"quant_min_bound": 0}, "quant_min_bound"),
        ({"quant_min_bound": -200}, "quant_min_bound"),
        ({"quant_round_type": 2}, "quant_round_type"),
        ({"norm_weight": paddle.ones([3])}, r"norm_weight must have shape \[12\]"),
        ({"bias": paddle.ones([4])}, r"^bias must have shape \[12\]"),
        ({"begin_norm_axis": 3}, "begin_norm_axis"),
    ],
)
def test_bad_arguments_are_named(change, words):
    good = {"x": paddle.ones([2, 3, 4]), "norm_weight": paddle.ones([12]), "norm_bias": None, "epsilon": 1e-6}
    good |= {"quant_scale": 1.0, "quant_max_bound": 127, "quant_min_bound": -127}
    with pytest.raises(ValueError, match=words):
        nd.compat.fused_rms_norm(**{**good, **change})
