import numpy as np
import paddle
import pytest

import normdispatch as nd
from normdispatch.dtypes import round_values
from normdispatch.ops.primitives import cast
from support.rms_norm import X, Y
from support.tensors import assert_close, normal, tensor, values

BAD_ARGUMENTS = [
    ({"x": None}, TypeError, "x must be a paddle.Tensor"),
    ({"x": np.ones((1, 2))}, TypeError, "x must be a paddle.Tensor, not ndarray"),
    ({"x": paddle.ones([1, 2], "int64")}, TypeError, "x must have one of the dtypes"),
    ({"x": paddle.ones([])}, ValueError, "x must have at least one axis"),
    ({"x": paddle.ones([1, 2]).to_sparse_coo(2)}, TypeError, "x must be a dense tensor"),
    ({"weight": [1, 1]}, TypeError, "weight must be a paddle.Tensor"),
    ({"weight": 1e-5}, TypeError, "weight must be a paddle.Tensor"),
    ({"weight": paddle.ones([3])}, ValueError, r"weight must have shape \[2\]"),
    ({"weight": paddle.ones([1, 2])}, ValueError, r"weight must have shape \[2\]"),
    ({"bias": paddle.ones([1])}, ValueError, r"bias must have shape \[2\]"),
    ({"epsilon": -1}, ValueError, "epsilon must be finite and at least 0"),
    ({"epsilon": float("nan")}, ValueError, "epsilon must be finite"),
    ({"epsilon": "1e-6"}, TypeError, "epsilon must be a number"),
    ({"epsilon": [1e-6]}, TypeError, "epsilon must be a number"),
    ({"epsilon": paddle.ones([1])}, TypeError, "epsilon must be a number"),
    ({"begin_norm_axis": 2}, ValueError, "begin_norm_axis is 2, but x has 2 axes"),
    ({"begin_norm_axis": 0.5}, TypeError, "begin_norm_axis must be an integer"),
    ({"begin_norm_axis": 0, "weight": paddle.ones([3])}, ValueError, r"weight must have shape \[2\] or \[1, 2\]"),
    ({"weight": None, "weight_offset": 1}, ValueError, "weight_offset needs a weight"),
    ({"round_to": "int8"}, TypeError, "round_to must be one of"),
    ({"out_dtype": "flaot32"}, TypeError, "out_dtype must be one of"),
    ({"residual": None}, TypeError, "residual must be a paddle.Tensor"),
    ({"residual": paddle.ones([2])}, ValueError, r"residual must have shape \[1, 2\]"),
]


@pytest.mark.parametrize(("change", "error", "words"), BAD_ARGUMENTS, ids=[words for _, _, words in BAD_ARGUMENTS])
def test_a_bad_argument_is_named_and_counts_against_no_kernel(change, error, words):
    good = {"x": tensor(X), "weight": tensor([1, 1])}
    nd.rms_norm(**good)
    with pytest.raises(error, match=words):
        (nd.add_rms_norm if "residual" in change else nd.rms_norm)(**{**good, **change})
    assert not nd.stats().fallbacks


@pytest.mark.parametrize("clear", ["_clear", "_clear_data", "_clear_dataptr"])
@pytest.mark.parametrize("name", ["x", "weight"])
@pytest.mark.parametrize("axis", [-1, 0])
def test_an_unallocated_input_points_to_the_op_before(name, clear, axis):
    arguments = {"x": tensor(X), "weight": tensor([1, 1]), "begin_norm_axis": axis}
    nd.rms_norm(**arguments)
    getattr(arguments[name], clear)()
    with pytest.raises(nd.UnallocatedTensorError, match=f"{name} has shape .* The op that produced it is at fault"):
        nd.rms_norm(**arguments)


def test_a_lazy_parameter_is_unallocated():
    with paddle.LazyGuard():
        layer = nd.nn.RMSNorm(2)
    with pytest.raises(nd.UnallocatedTensorError, match="weight"):
        layer(tensor(X))


@pytest.mark.parametrize(
    "spelling", [paddle.float16, "float16", " Float16 ", np.float16, np.dtype("float16")], ids=repr
)
def test_a_dtype_may_be_spelt_in_any_usual_way(spelling):
    assert nd.rms_norm(tensor(X), epsilon=np.float32(1e-6), out_dtype=spelling).dtype == paddle.float16


@pytest.mark.parametrize("parameter_shape", [(3, 4), (12,)])
@pytest.mark.parametrize("axis", [1, -2])
def test_several_axes_are_normalised_together(backend, axis, parameter_shape):
    h, factor = normal(2, 3, 4), normal(3, 4, seed=1)
    x = tensor(h.transpose(2, 1, 0), "float64", trainable=True)
    weight = tensor(factor.reshape(parameter_shape), "float64", trainable=True)
    y, total = nd.add_rms_norm(x.transpose([2, 1, 0]), tensor(0 * h, "float64"), weight, 0, begin_norm_axis=axis)
    y.backward()
    inverse = 1 / np.sqrt((h * h).mean((1, 2), keepdims=True))
    normalised = h * inverse
    dx = (factor - normalised * (factor * normalised).mean((1, 2), keepdims=True)) * inverse
    assert_close(y, normalised * factor)
    assert_close(total, h)
    assert_close(weight.grad, normalised.sum(0).reshape(parameter_shape))
    assert_close(x.grad, dx.transpose(2, 1, 0))


def test_a_float32_residual_stream_stays_float32(backend):
    y, total = nd.add_rms_norm(tensor([[1, 2]], "bfloat16"), tensor([[2.001, 2]]))
    assert (y.dtype, total.dtype) == (paddle.bfloat16, paddle.float32)
    assert_close(total, [[3.001, 4]])


def test_it_is_the_rounded_sum_that_is_normalised(backend):
    y, total = nd.add_rms_norm(tensor(X, "bfloat16"), tensor([[2**-8, 0]], "bfloat16"), out_dtype="float32")
    assert values(total).tolist() == X
    assert_close(y, Y)


def test_a_row_does_not_depend_on_its_neighbours(backend):
    rows = normal(70, 3001)
    rows[3], rows[5] = np.nan, np.inf
    together = values(nd.rms_norm(tensor(rows)))
    for row in (0, 4, 69):
        assert (values(nd.rms_norm(tensor(rows[row]))) == together[row]).all()


def test_no_argument_is_changed(backend):
    arrays = {"x": normal(4, 6), "residual": normal(4, 6, seed=1), "weight": normal(6), "bias": normal(6, seed=1)}
    inputs = {name: tensor(array, "float64", trainable=True) for name, array in arrays.items()}
    grads = [tensor(normal(4, 6, seed=2), "float64") for _ in range(2)]
    paddle.autograd.backward(list(nd.add_rms_norm(**inputs, weight_offset=1)), grads)
    assert all((values(inputs[name]) == array).all() for name, array in arrays.items())
    assert all((values(grad) == normal(4, 6, seed=2)).all() for grad in grads)


def test_sums_do_not_drift_over_a_million_terms(backend):
    weight = tensor([1, 1], trainable=True)
    nd.rms_norm(tensor(np.tile(X, (1_000_003, 1))), weight).backward()
    assert_close(weight.grad, 1_000_003 * Y[0])
    assert_close(nd.rms_norm(paddle.full([1_000_003], 0.1), epsilon=0), np.ones(1_000_003))


def test_composed_casts_round_to_nearest_even_on_every_release():
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float64)
    ties = np.append((halves[:-1] + halves[1:]) / 2, 65520).astype(np.float32)
    edges = np.concatenate(
        [ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), 2.0 ** np.arange(-126, 127, 0.3), [np.inf, np.nan]]
    )
    edges = np.concatenate([edges, -edges]).astype(np.float32)
    np.testing.assert_array_equal(values(cast(tensor(edges), "float16")), round_values(edges, "float16"))
