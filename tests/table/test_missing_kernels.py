"""On a CPU, half types and narrow integers run through a wider kernel, and a frozen input crashes nothing."""

import numpy as np
import paddle
import pytest
from paddle.nn import functional as F

import normdispatch as nd
from normdispatch.dtypes import HALVES
from normdispatch.verify.tolerances import tolerance
from support.tensors import normal, tensor, values
from table.calls import ARITHMETIC_CALLS, FLOAT_CALLS, INTEGER_CALLS, RANDOM_CALLS, highest_order, results_of, variables

pytestmark = pytest.mark.usefixtures("enabled")

# Paddle's own Python code asks for float32 here.
GIVE_FLOAT32 = {"paddle.median(x)"}
# With a frozen input, Paddle crashes while it works out the shapes of their gradients.
CRASH_BEFORE_THEIR_KERNEL = "paddle.meshgrid", "paddle.vision.ops.deform_conv2d"


@pytest.mark.parametrize("call", [*FLOAT_CALLS, *RANDOM_CALLS])
def test_a_half_type_gives_the_results_and_gradients_of_a_wide_one(call):
    if (order := highest_order(call)) is None:
        assert not paddle.__version__.startswith("3.3.")
        pytest.skip("this release lacks the function")
    if call == "paddle.std(x)" and paddle.__version__.startswith(("3.1.", "3.2.")):
        order = 1  # It sums into another dtype, and those releases cannot differentiate such a sum twice.
    expected = results_of(call, "float32", order)
    for dtype in HALVES:
        for (name, actual), (wide, right) in zip(results_of(call, dtype, order), expected, strict=True):
            assert (name, actual.shape) == (wide.replace("float32", dtype), right.shape) or call in GIVE_FLOAT32
            assert np.isfinite(actual).all()
            if call not in RANDOM_CALLS and right.size:
                np.testing.assert_allclose(actual, right, rtol=0, atol=tolerance(dtype).guard * np.abs(right).max())


@pytest.mark.parametrize("call", [it for it in FLOAT_CALLS if not it.startswith(CRASH_BEFORE_THEIR_KERNEL)])
def test_freezing_an_input_leaves_the_gradients_of_the_others(call):
    def gradients(frozen):
        known = variables("float32")
        leaves = {name: it for name, it in known.items() if isinstance(it, paddle.Tensor) and not it.stop_gradient}
        for name in frozen:
            leaves.pop(name).stop_gradient = True
        results = [it for it in paddle.utils.flatten(eval(call, known)) if not it.stop_gradient]
        paddle.autograd.backward(results, [tensor(normal(*it.shape)) for it in results]) if results else None
        return {name: values(it.grad) for name, it in leaves.items() if it.grad is not None}

    expected = gradients([]) if highest_order(call) else {}
    for frozen in expected if len(expected) > 1 else ():
        found = gradients([frozen])
        assert found.keys() == expected.keys() - {frozen}
        for name, actual in found.items():
            np.testing.assert_allclose(
                actual, expected[name], atol=tolerance("float32").guard * np.abs(expected[name]).max()
            )


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int8", "int16"])
@pytest.mark.parametrize("call", [*INTEGER_CALLS, *ARITHMETIC_CALLS])
def test_a_narrow_integer_gives_exactly_the_results_of_a_wide_one(call, dtype):
    if dtype == "bool" and call in ARITHMETIC_CALLS:
        return pytest.skip("bool has no such arithmetic")
    known = variables(dtype)
    wide = known | {"dtype": "int64"} | {name: known[name].astype("int64") for name in ("k", "m", "odd")}
    for (name, actual), (_, right) in zip(
        results_of(call, dtype, 0, known), results_of(call, "int64", 0, wide), strict=True
    ):
        np.testing.assert_array_equal(actual, right.astype("int64").astype(name))


def test_the_float16_ops_that_a_cpu_lacks():
    """https://github.com/PaddlePaddle/Paddle/issues/78461"""
    x = tensor([[0.5, 1.5], [2.5, 4]], "float16")
    assert values(x * x).tolist() == [[0.25, 2.25], [6.25, 16]]
    assert values(x.cumsum(1)).tolist() == [[0.5, 2], [2.5, 6.5]]
    assert (float(x.prod()), x.prod().dtype) == (7.5, paddle.float16)
    assert nd.stats().calls["paddle.cumsum", "device.float32"] == 1


def test_a_bool_is_padded():
    """https://github.com/PaddlePaddle/Paddle/issues/43802"""
    assert F.pad(paddle.to_tensor([[True, False]]), [0, 0, 1, 1], value=1).tolist() == [[True, True, False, True]]


def test_solve_takes_a_frozen_right_side():
    """https://github.com/PaddlePaddle/Paddle/issues/52836"""
    matrix = tensor(np.diag([2, 4]), trainable=True)
    paddle.linalg.solve(matrix, tensor([[2], [4]])).sum().backward()
    assert matrix.grad.tolist() == [[-0.5, -0.5], [-0.25, -0.25]]


def test_baddbmm_takes_frozen_inputs():
    start, x, y = tensor(np.zeros((1, 1, 1))), tensor([[[2, 3]]]), tensor([[[1], [1]]], trainable=True)
    paddle.baddbmm(start, x, y).backward()
    assert y.grad.tolist() == [[[2], [3]]]


@pytest.mark.parametrize("frozen", ["weight", "bias"])
def test_batch_norm_trains_one_parameter_while_the_other_is_frozen(frozen):
    layer = paddle.nn.BatchNorm1D(1, epsilon=0.0)
    getattr(layer, frozen).stop_gradient = True
    layer(tensor([[1], [3]], trainable=True)).backward(tensor([[1], [4]]))
    trained, expected = (layer.bias, 5) if frozen == "weight" else (layer.weight, 3)
    assert (trained.grad.item(), getattr(layer, frozen).grad) == (pytest.approx(expected), None)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", ["SGD", "Momentum", "Adam", "AdamW"])
def test_a_master_weight_keeps_steps_that_the_half_type_would_lose(name, dtype):
    def trained(dtype, **options):
        weight = paddle.base.framework.EagerParamBase.from_tensor(tensor(np.ones(4), dtype))
        weight.stop_gradient = False
        optimizer = getattr(paddle.optimizer, name)(1e-4, parameters=[weight], **options)
        for _ in range(200):
            weight.grad = tensor([1, -1, 0.5, 0.25], dtype)
            optimizer.step()
        return values(weight)

    expected = trained("float32")
    assert abs(expected[0] - 1) > 0.019
    np.testing.assert_allclose(trained(dtype, multi_precision=True), expected, rtol=tolerance(dtype).relative / 2)


@pytest.mark.parametrize("dtype", HALVES)
def test_long_sums_in_a_half_type_are_right(dtype):
    """Some of the CPU's own kernels sum in the half type, and stop growing."""
    x, bias = tensor(np.ones((5000, 2)), dtype), tensor([1, 1], dtype, trainable=True)
    table = tensor([[1, 1]], dtype, trainable=True)
    (x * bias - bias * 2 + F.embedding(paddle.zeros([5000], "int64"), table)).backward()
    for result, expected in (x.sum(), 10000), (x.sum(0), 5000), (x.mean(), 1), (bias.grad, -5000), (table.grad, 5000):
        np.testing.assert_allclose(values(result), expected, rtol=3 * tolerance(dtype).relative)


@pytest.mark.parametrize("dtype", HALVES)
def test_a_static_program_in_a_half_type_trains(dtype):
    def function(x, weight):
        return F.softmax(F.gelu(x @ weight)).square().sum(0)

    def run(function):
        x, weight = (tensor(normal(4, 4, seed=it), dtype, trainable=True) for it in range(2))
        (result := function(x, weight)).backward()
        return [values(it) for it in (result, x.grad, weight.grad)]

    for traced, eager in zip(run(paddle.jit.to_static(function, full_graph=True)), run(function), strict=True):
        np.testing.assert_allclose(traced, eager, rtol=0, atol=tolerance(dtype).guard * np.abs(eager).max())
