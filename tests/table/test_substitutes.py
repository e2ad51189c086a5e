"""The `cpu` backend's kernels behind Paddle's ops, beside Paddle's own kernels in float64."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import paddle
import pytest
from paddle import _C_ops, nn
from paddle.nn import functional as F

import normdispatch as nd
import normdispatch_cpu
from normdispatch.verify.tolerances import tolerance
from support.devices import run_on_device
from support.processes import run_python
from support.tensors import normal, tensor, values

pytestmark = pytest.mark.usefixtures("enabled")


class Case(NamedTuple):
    """If `is_linear`, the same call on the inputs' sizes gives each value's scale."""

    kernels: str
    function: Callable
    shapes: list
    is_linear: bool = False


def product(x, y, *flags, kernels="matmul matmul_grad"):
    return Case(kernels, lambda a, b: paddle.matmul(a, b, *flags), [x, y], True)


def convolution(x, weight, kernels="conv2d conv2d_grad", **options):
    return Case(kernels, lambda a, b: F.conv2d(a, b, **options), [x, weight], True)


def depthwise(stride, padding, dilation):
    options = [stride] * 2, [padding] * 2, "EXPLICIT", 5, [dilation] * 2, "NCHW"
    return Case(
        "depthwise_conv2d", lambda x, w: _C_ops.depthwise_conv2d(x, w, *options), [[2, 5, 19, 40], [5, 1, 3, 3]], True
    )


def batch_norm(shape, channels, **options):
    def function(x, weight, bias):
        mean, variance = (
            paddle.full([channels], it, "float64" if x.dtype == paddle.float64 else "float32") for it in (0.25, 2)
        )
        weight, bias = weight.astype(mean.dtype), bias.astype(mean.dtype)
        y = F.batch_norm(x, mean, variance, weight, bias, **options)
        return y, mean, variance

    return Case("batch_norm batch_norm_grad", function, [shape, [channels], [channels]])


def group_norm(shape, layout):
    def function(x, weight, bias):
        return F.group_norm(x, 2, 1e-5, weight, bias, layout)

    return Case("group_norm group_norm_grad", function, [shape, [6], [6]])


CASES = {
    "a product with every edge": product([3, 17, 401], [401, 67]),
    "a product of several blocks": product([130, 800], [800, 420]),
    "a product with x transposed": product([2, 70, 53], [2, 70, 35], True),
    "a product with y transposed": product([29, 70], [45, 70], False, True),
    "a product with both transposed": product([2, 1, 33, 18], [2, 1, 50, 33], True, True),
    "a product that broadcasts": product([2, 3, 7, 9], [2, 1, 9, 5], kernels="matmul"),
    "a product of a matrix with a batch": product([7, 9], [3, 9, 5], kernels="matmul"),
    "a product of one row": product([1, 1, 1203], [1203, 4203]),
    "a product of three rows": product([3, 100], [100, 45]),
    "a product of two rows with y transposed": product([2, 2100], [70, 2100], False, True),
    "a product with a vector": product([4, 6, 40], [40]),
    "a product of a vector": product([40], [40, 7]),
    "a product of two vectors": product([40], [40]),
    "an outer product": product([9, 1], [1, 40]),
    "bmm": Case("bmm bmm_grad", paddle.bmm, [[3, 13, 20], [3, 20, 33]], True),
    "linear": Case("matmul add", F.linear, [[2, 9, 40], [40, 33], [33]], True),
    "a 3 x 3 convolution": convolution([2, 5, 13, 11], [7, 5, 3, 3], padding=1),
    "a convolution of several blocks": convolution([1, 50, 40, 37], [30, 50, 3, 3], padding=1),
    "a pointwise convolution": convolution([2, 20, 9, 7], [13, 20, 1, 1]),
    "a strided pointwise convolution": convolution([2, 8, 9, 70], [6, 8, 1, 1], stride=2),
    "a padded pointwise convolution": convolution([1, 8, 5, 5], [6, 8, 1, 1], padding=1),
    "a stem": convolution([2, 3, 45, 75], [8, 3, 7, 7], stride=2, padding=3),
    "patches": convolution([3, 3, 28, 42], [16, 3, 14, 14], stride=14),
    "one patch for each sample": convolution([9, 3, 4, 5], [16, 3, 4, 5]),
    "a convolution in groups": convolution(
        [2, 6, 10, 9], [12, 3, 2, 3], groups=2, dilation=[2, 1], padding=[1, 0, 2, 3]
    ),
    "a convolution with SAME": convolution([1, 4, 10, 11], [6, 4, 4, 3], stride=[3, 2], padding="SAME"),
    "a convolution with VALID": convolution([1, 4, 10, 31], [6, 4, 3, 3], padding="VALID"),
    "a convolution along one axis": Case(
        "conv2d", lambda x, w: F.conv1d(x, w, padding=2), [[2, 4, 50], [6, 4, 5]], True
    ),
    "a depthwise convolution": depthwise(1, 1, 1),
    "a strided depthwise convolution": depthwise(2, 2, 2),
    "max pooling": Case("pool2d", lambda x: F.max_pool2d(x, 3, 2, 1), [[2, 3, 21, 70]]),
    "max pooling over the edge": Case("pool2d", lambda x: F.max_pool2d(x, 2, ceil_mode=True), [[1, 9, 5, 7]]),
    "a sum with a bias": Case("add add_grad", paddle.add, [[5, 70, 45], [45]], True),
    "a sum with a bias for each plane": Case("add add_grad", paddle.add, [[4, 3, 9, 11], [3, 1, 1]], True),
    "a sum with one value": Case("add add_grad", paddle.add, [[700, 41], []], True),
    "a sum of equals": Case("add add_grad", paddle.add, [[40_003], [40_003]], True),
    "a difference": Case("subtract", paddle.subtract, [[4, 1, 37], [4, 5, 1]]),
    "a product over heads": Case("multiply", paddle.multiply, [[2, 7, 3, 64], [1, 7, 1, 64]], True),
    "a quotient": Case("divide", lambda x, y: x / y.detach(), [[9, 35], [9, 1]], True),
    "scale": Case("scale", lambda x: paddle.scale(x, 1.5, 0.25), [[9, 35]], True),
    "scale after its bias": Case("scale", lambda x: paddle.scale(x, 1.5, 0.25, False), [[9, 35]], True),
    "a square": Case("pow", lambda x: x**2, [[9, 35]]),
    "a cube": Case("pow", lambda x: paddle.pow(x, 3), [[9, 35]]),
    "relu": Case("relu relu_grad", F.relu, [[9, 35]]),
    "gelu": Case("gelu gelu_grad", lambda x: F.gelu(4 * x), [[30, 35]]),
    "gelu by tanh": Case("gelu gelu_grad", lambda x: F.gelu(4 * x, True), [[30, 35]]),
    "silu": Case("silu silu_grad", lambda x: F.silu(4 * x), [[30, 35]]),
    "swiglu": Case("swiglu", lambda x, y: _C_ops.swiglu(x, y), [[9, 35], [9, 35]]),
    "tanh": Case("tanh", lambda x: paddle.tanh(x / 2), [[30, 35]]),
    "a mean along rows": Case("mean", lambda x: x.mean(-1, keepdim=True), [[7, 9, 301]], True),
    "a mean of planes": Case("mean", lambda x: x.mean([0, 2, 3]), [[3, 5, 7, 9]], True),
    "a sum of all": Case("sum", paddle.sum, [[70, 301]], True),
    "concat": Case("concat", lambda *parts: paddle.concat(parts, -2), [[3, 5, 7], [3, 1, 7], [3, 40, 7]], True),
    "tile": Case("tile", lambda x: paddle.tile(x, [2, 1, 3]), [[5, 7]], True),
    "layer norm": Case(
        "layer_norm layer_norm_grad", lambda x, w, b: F.layer_norm(x, 45, w, b), [[3, 7, 45], [45], [45]]
    ),
    "a bare layer norm": Case("layer_norm layer_norm_grad", lambda x: F.layer_norm(x, [7, 45]), [[3, 7, 45]]),
    "group norm": group_norm([3, 6, 5, 9], "NCHW"),
    "group norm with channels last": group_norm([3, 5, 9, 6], "NHWC"),
    "instance norm": Case(
        "instance_norm instance_norm_grad",
        lambda x, w, b: F.instance_norm(x, weight=w, bias=b),
        [[3, 4, 5, 9], [4], [4]],
    ),
    "batch norm": batch_norm([4, 6, 5, 9], 6, training=True),
    "batch norm with channels last": batch_norm([4, 5, 9, 6], 6, training=True, data_format="NHWC"),
    "batch norm of rows": batch_norm([40, 6], 6, training=True),
    "a frozen batch norm": batch_norm([4, 6, 5, 9], 6, training=True, use_global_stats=True),
    "batch norm in inference": batch_norm([4, 6, 5, 9], 6, training=False),
    "softmax": Case("softmax softmax_grad", F.softmax, [[3, 7, 45]]),
}


def results(case, inputs, dtype, change=lambda it: it, frozen=()):
    given = [tensor(change(it), dtype) for it in inputs]
    for index, it in enumerate(given):
        it.stop_gradient = index in frozen
    outputs = paddle.utils.flatten(case.function(*given))
    incoming = tensor(change(values(tensor(normal(*outputs[0].shape, seed=9), "bfloat16"))), dtype)
    # The other gradients are Paddle's own, and are tested with the kernels that it lacks.
    wanted = [it for it in given if not it.stop_gradient and "_grad" in case.kernels]
    return [values(it) for it in (*outputs, *(paddle.grad(outputs[0], wanted, incoming) if wanted else ()))]


def served():
    stats = nd.stats()
    return {op.removeprefix("paddle.") for op, backend in (*stats.calls, *stats.backward_calls) if backend == "cpu"}


def check(case, dtype, frozen=()):
    inputs = [values(tensor(normal(*shape, seed=seed), dtype)) for seed, shape in enumerate(case.shapes)]
    expected = results(case, inputs, "float64", frozen=frozen)
    scales = results(case, inputs, "float64", np.abs, frozen) if case.is_linear else map(np.abs, expected)
    nd.reset_stats()
    for actual, right, scale in zip(results(case, inputs, dtype, frozen=frozen), expected, scales, strict=True):
        scale = scale if case.is_linear else scale + np.sqrt(np.mean(right**2))
        assert actual.shape == right.shape
        assert (np.abs(actual - right) / (tolerance(dtype).relative * scale + tolerance(dtype).floor)).max() <= 1
    # The gradient of a convolution in a half type runs through Paddle's float32 kernel.
    assert set(case.kernels.split()) - served() <= ({"conv2d_grad"} if dtype != "float32" else set())
    assert not nd.stats().fallbacks


@pytest.fixture(params=normdispatch_cpu.instruction_sets())
def each_instruction_set(request):
    previous = normdispatch_cpu.settings().isa
    normdispatch_cpu.configure(isa=request.param)
    yield
    normdispatch_cpu.configure(isa=previous)


@pytest.mark.usefixtures("each_instruction_set")
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name, dtype):
    check(CASES[name], dtype)


@pytest.mark.parametrize(
    ("name", "frozen"),
    [
        (name, index)
        for name, it in CASES.items()
        if "_grad" in it.kernels
        and it.shapes[1:]
        and name != "instance norm"  # Paddle itself cannot freeze its inputs.
        for index in range(len(it.shapes))
    ],
)
def test_a_frozen_input(name, frozen):
    check(CASES[name], "float32", [frozen])


def test_random_products_and_convolutions():
    random = np.random.default_rng(0)
    for _ in range(60):
        rows, depth, columns = (int(it) for it in random.integers(1, 70, 3))
        flags = [bool(it) for it in random.integers(0, 2, 2)]
        shapes = ([rows, depth], [depth, columns])
        check(product(*(it[::-1] if flag else it for it, flag in zip(shapes, flags, strict=True)), *flags), "float32")
        size, stride, dilation, padding = (random.integers(low, 4, 2).tolist() for low in (1, 1, 1, 0))
        image = [2, 3, *random.integers(7, 40, 2).tolist()]
        check(convolution(image, [5, 3, *size], stride=stride, dilation=dilation, padding=padding), "float32")


@pytest.mark.parametrize(
    "name", ["a product of several blocks", "a product of one row", "a convolution of several blocks"]
)
def test_threads_change_no_bit(name):
    def bits(threads):
        nd.configure(num_threads=threads)
        return [it.tobytes() for it in results(CASES[name], [normal(*it) for it in CASES[name].shapes], "float32")]

    assert bits(1) == bits(2) == bits(5)


@pytest.mark.usefixtures("each_instruction_set")
@pytest.mark.parametrize("order", [[1, 0, 2], [0, 2, 1], [2, 1, 0], [2, 0, 1]])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_transpose_in_a_static_program(order, dtype):
    def function(x):
        return paddle.transpose(x, order)

    x, traced = tensor(normal(3, 70, 37), dtype), paddle.jit.to_static(function, full_graph=True)
    assert np.array_equal(values(traced(x)), values(x).transpose(order))
    assert "transpose" in served()


@pytest.mark.usefixtures("each_instruction_set")
@pytest.mark.parametrize(("dtype", "bits"), [("float16", 11), ("bfloat16", 8)])
def test_a_cast_rounds_to_the_nearest_even(dtype, bits):
    unit = 2.0 ** (1 - bits)
    given = [1 + unit / 2, 1 + 3 * unit / 2, 1 + unit * 0.51, -np.inf, -0.0, 3.4e38, np.nan]
    narrow = paddle.to_tensor(given, "float32").astype(dtype)
    np.testing.assert_equal(
        narrow.astype("float32").numpy(), [1, 1 + 2 * unit, 1 + unit, -np.inf, -0.0, np.inf, np.nan]
    )
    assert "cast" in served()


@pytest.mark.parametrize(
    "function", [F.relu, F.silu, paddle.tanh, F.gelu, lambda x: F.gelu(x, True), F.softmax, paddle.mean]
)
@pytest.mark.parametrize(
    "row", [[np.inf, 1], [-np.inf, -np.inf], [np.nan, 1], [1e30, -1e30], [1e-20, -3e-12], [-30, 90]]
)
def test_extreme_values_give_what_float64_gives(function, row):
    x = np.array([row], np.float32)
    expected = values(function(tensor(x, "float64")))
    np.testing.assert_allclose(values(function(tensor(x))), expected, tolerance("float32").relative, 1e-26)
    assert served()


def test_work_in_place():
    x, y = tensor(normal(300, 300)), tensor(normal(300, seed=1))
    expected = np.maximum((values(x) + values(y)) * 2, 0)
    address = x.data_ptr()
    F.relu_(x.add_(y).scale_(2))
    assert (x.data_ptr(), served()) == (address, {"add", "scale", "relu"})
    np.testing.assert_allclose(values(x), expected, 0, tolerance("float32").relative * expected.max())
    assert np.array_equal(values(x.clone().cast_("bfloat16")), values(x.astype("bfloat16")))


def test_adamw():
    def trained(dtype):
        weight = paddle.create_parameter([70, 45], dtype)
        weight.set_value(tensor(normal(70, 45), dtype))
        optimizer = paddle.optimizer.AdamW(0.01, parameters=[weight], weight_decay=0.5)
        for step in range(3):
            (weight * tensor(normal(70, 45, seed=step + 1), dtype)).sum().backward()
            optimizer.step(), optimizer.clear_grad()
        return values(weight)

    expected = trained("float64")
    np.testing.assert_allclose(trained("float32"), expected, 0, tolerance("float32").relative * np.abs(expected).max())
    assert nd.stats().calls["paddle.adamw", "cpu"] == 3


@pytest.mark.parametrize("name", ["linear", "a 3 x 3 convolution", "instance norm", "batch norm", "silu"])
def test_second_order_gradients(name):
    def penalty_gradient(dtype):
        given = [
            tensor(normal(*shape, seed=seed).astype(np.float32), dtype) for seed, shape in enumerate(CASES[name].shapes)
        ]
        for it in given:
            it.stop_gradient = False
        y = paddle.utils.flatten(CASES[name].function(*given))[0]
        (slope,) = paddle.grad((y * y * tensor(normal(*y.shape, seed=8), dtype)).sum(), given[0], create_graph=True)
        return values(paddle.grad((slope * slope).sum(), given[0])[0])

    expected = penalty_gradient("float64")
    np.testing.assert_allclose(
        penalty_gradient("float32"), expected, 0, tolerance("float32").guard * np.abs(expected).max()
    )
    assert CASES[name].kernels.split()[0] in served()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("layout", "axes"), [("NCHW", [0, 1, 2, 3]), ("NHWC", [0, 2, 3, 1])])
def test_a_group_norm_without_a_weight_has_the_right_gradient(layout, axes, dtype):
    def composed(x):
        groups = x.reshape([2, 2, -1])
        centred = groups - groups.mean(-1, True)
        return (centred / ((centred * centred).mean(-1, True) + 1e-5).sqrt()).reshape(x.shape)

    x, incoming = normal(2, 4, 6, 5), normal(2, 4, 6, 5, seed=1)
    exact, given = tensor(x, "float64", trainable=True), tensor(x.transpose(axes), dtype, trainable=True)
    (right,) = paddle.grad(composed(exact), exact, tensor(incoming, "float64"))
    (actual,) = paddle.grad(F.group_norm(given, 2, data_format=layout), given, tensor(incoming.transpose(axes), dtype))
    assert np.abs(values(actual) - values(right).transpose(axes)).max() < tolerance("float32").guard
    assert ("group_norm_grad" in served(), nd.stats().fallbacks) == (dtype == "float32", ())


def test_pooling_with_same_padding_and_an_extra_window_is_left_to_paddle():
    x = normal(2, 4, 6, 6)
    result = F.max_pool2d(tensor(x), 1, 4, "SAME", ceil_mode=True)
    assert np.array_equal(result.numpy()[..., :2, :2], x.astype("float32")[..., ::4, ::4])
    assert not nd.stats().fallbacks


def test_an_exported_group_norm_is_right_under_a_large_mean(tmp_path):
    paddle.jit.save(nn.GroupNorm(1, 1), path := str(tmp_path / "norm"), [paddle.static.InputSpec([1, 1, 2, 2])])
    config = paddle.inference.Config(f"{path}.json", f"{path}.pdiparams")
    config.disable_glog_info()
    (y,) = paddle.inference.create_predictor(config).run([tensor(50_000 + np.reshape([0, 2, 4, 6], [1, 1, 2, 2]))])
    expected = np.array([-3, -1, 1, 3]) / np.sqrt(5 + 1e-5)
    np.testing.assert_allclose(values(y).ravel(), expected, tolerance("float32").relative)
    assert "group_norm" in served()


@pytest.mark.parametrize(
    ("settings", "left"),
    [
        ({"disable": "cpu"}, set()),
        ({"disable": "CPU: paddle.matmul"}, {"add"}),
        ({"disable": "cpu:rms_norm"}, {"matmul", "add"}),
        ({"backends": "composed"}, set()),
    ],
)
def test_the_settings_turn_them_off(settings, left):
    nd.configure(**settings)
    F.linear(tensor(normal(2, 3)), tensor(normal(3, 4)), tensor(normal(4)))
    assert served() == left


def test_a_misspelt_kernel_is_refused():
    with pytest.raises(nd.SettingError, match=r"paddle\.matmull"):
        nd.configure(disable="cpu:paddle.matmull")


def test_one_that_fails_its_check_gives_way_to_paddles(enabled):
    """No sound kernel can meet a tolerance of zero, so that stands for a fault."""
    from normdispatch.table.entries import table

    native, numbers = table().native, [table().rules.dtypes[it] for it in ("float32", "float64")]
    x = tensor(normal(30, 35))
    try:
        for number in numbers:
            native.set_tolerance(number, 1e-30, 1e-30, 1e-30, 0, 1e38)
        with pytest.warns(nd.DispatchWarning, match=r"the cpu kernel of paddle\.gelu .* go to Paddle's own"):
            ours = [values(F.gelu(x)), nd.stats()][0]
    finally:
        for number, dtype in zip(numbers, ("float32", "float64"), strict=True):
            native.set_tolerance(number, *tolerance(dtype), np.finfo(dtype).max)
    assert not served()
    enabled.undo()
    assert np.array_equal(ours, values(F.gelu(x)))


def test_large_outputs_come_from_the_pool_and_outlive_undo(enabled):
    x = tensor(normal(512, 512))
    before = normdispatch_cpu.pool_usage().used_bytes
    y = x + x
    row = y[3]
    assert normdispatch_cpu.pool_usage().used_bytes - before == 512 * 512 * 4
    enabled.undo()
    del y
    assert np.array_equal(values(row), 2 * values(x)[3])
    del row
    assert normdispatch_cpu.pool_usage().used_bytes == before


def test_neither_a_weight_nor_an_image_is_widened_or_unfolded_whole():
    program = """
        import re, paddle, normdispatch as nd
        def peak():
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1000
        nd.enable()
        weight, image = paddle.ones([8192, 8192], "bfloat16"), paddle.ones([1, 16, 1024, 1024])
        before = peak()
        for rows in 1, 16:
            paddle.ones([rows, 8192], "bfloat16") @ weight
        paddle.nn.functional.conv2d(image, paddle.ones([2, 16, 3, 3]))
        print(peak() - before)
    """
    assert float(run_python(program).stdout) < 100  # The weight would take 268 MB, and the image 602 MB.


def test_they_serve_a_device_in_host_memory_and_no_other():
    program = """
        import paddle, normdispatch as nd
        nd.enable()
        print((paddle.to_tensor([[1.0, 2.0]]) @ paddle.to_tensor([[3.0], [4.0]])).item(), *nd.stats().calls)
    """
    for name, backend in {"custom_cpu": "cpu", "acme": "device"}.items():
        said = run_on_device(program, name, "matmul:never=none").stdout
        assert said.startswith("11.0")
        assert f"('paddle.matmul', '{backend}')" in said
