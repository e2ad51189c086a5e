"""Our gradients must behave as those of ordinary Paddle ops, so Paddle's autograd over such ops is the yardstick."""

import gc
import itertools
import weakref

import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.utils import recompute

import normdispatch as nd
from normdispatch._paddle import engine, passes
from normdispatch._paddle.tensors import wrap_array
from normdispatch.autograd import attach
from support.tensors import assert_close, normal, tensor, values

pytestmark = pytest.mark.usefixtures("backend")

SHAPES = {"x": (3, 5), "residual": (3, 5), "weight": (5,), "bias": (5,)}


def ours(x, residual, weight, bias):
    return nd.add_rms_norm(x, residual, weight, bias=bias)


def ours_unfused(x, residual, weight, bias):
    total = x + residual
    return nd.rms_norm(total, weight, bias=bias), total


def ordinary(x, residual, weight, bias):
    total = x + residual
    return total * paddle.rsqrt((total * total).mean(-1, keepdim=True) + 1e-6) * weight + bias, total


def inputs(frozen=()):
    return [tensor(normal(*s, seed=i), "float64", name not in frozen) for i, (name, s) in enumerate(SHAPES.items())]


def loss(*outputs):
    return sum((output * output * tensor(normal(3, 5, seed=9), "float64")).sum() for output in outputs)


def grads_of(tensors):
    return [t.grad for t in tensors]


def after_other_ops(op):
    """The op on inputs that are not leaves."""

    def run(*tensors):
        return op(*(t * 1 for t in tensors))

    run.direct = op  # Paddle's own scale crashes if its input is among no_grad_vars.
    return run


@pytest.fixture(params=[ours, ours_unfused, after_other_ops(ours)], ids=["fused", "unfused", "inner"])
def behaves_as_ordinary_ops(request):
    def check(scenario, frozen=()):
        expected = scenario(ordinary, inputs(frozen))
        assert any(grad is not None for grad in expected)
        for _ in range(2):  # checked, and then trusted
            for grad, right in zip(scenario(request.param, inputs(frozen)), expected, strict=True):
                assert (grad is None) == (right is None)
                if right is not None:
                    # Paddle's own float64 ops take some constants in float32.
                    assert_close(grad, values(right), rounded_to="float32")

    return check


@pytest.mark.parametrize("frozen", [c for n in range(4) for c in itertools.combinations(SHAPES, n)], ids="+".join)
def test_every_pattern_of_frozen_inputs(behaves_as_ordinary_ops, frozen):
    behaves_as_ordinary_ops(lambda op, t: loss(*op(*t)).backward() or grads_of(t), frozen)


def test_repeated_backward_accumulates(behaves_as_ordinary_ops):
    def scenario(op, tensors):
        y, total = op(*tensors)
        loss(y, total).backward(retain_graph=True)
        loss(total).backward(retain_graph=True)
        subset = paddle.grad(loss(y), [tensors[2]], retain_graph=True)
        loss(y).backward()
        return [*subset, *grads_of(tensors)]

    behaves_as_ordinary_ops(scenario)


@pytest.mark.parametrize("index", range(4))
def test_grad_of_a_subset(behaves_as_ordinary_ops, index):
    behaves_as_ordinary_ops(lambda op, t: [*paddle.grad(loss(*op(*t)), [t[index]]), *grads_of(t)])


@pytest.mark.parametrize("frozen", [(), ("x",), ("weight", "bias"), ("x", "residual")], ids="+".join)
def test_second_order(behaves_as_ordinary_ops, frozen):
    def scenario(op, tensors):
        trainable = [t for t in tensors if not t.stop_gradient]
        first = paddle.grad(loss(*op(*tensors)), trainable, create_graph=True)
        sum((grad * grad).sum() for grad in first).backward()
        return [*first, *grads_of(tensors)]

    behaves_as_ordinary_ops(scenario, frozen)


def test_second_order_from_a_constant_gradient(behaves_as_ordinary_ops):
    def scenario(op, tensors):
        (first,) = paddle.grad(op(*tensors)[0], tensors[0], tensor(normal(3, 5), "float64"), create_graph=True)
        return paddle.grad(loss(first), tensors[:3])

    behaves_as_ordinary_ops(scenario)


@pytest.fixture(params=[False, True], ids=["kernels", "primitives"])
def either_kind_of_paddle_gradients(request):
    paddle.base.core.set_prim_eager_enabled(request.param)
    yield
    paddle.base.core.set_prim_eager_enabled(False)


@pytest.mark.usefixtures("either_kind_of_paddle_gradients")
@pytest.mark.parametrize("is_weight_trained", [False, True])
def test_second_order_in_float32_where_no_cast_is_among_our_nodes(is_weight_trained):
    def penalised(norm, dtype):
        x, weight = tensor(normal(3, 5), dtype, True), tensor(normal(5, seed=1), dtype, is_weight_trained)
        y = norm(x, weight)
        (first,) = paddle.grad((y * y).sum(), x, create_graph=True)
        ((first * first).sum() + x.sum()).backward()
        return x.grad

    expected = penalised(lambda x, weight: ordinary(x, 0.0, weight, 0.0)[0], "float64")
    assert_close(penalised(nd.rms_norm, "float32"), values(expected))


@pytest.mark.usefixtures("either_kind_of_paddle_gradients")
def test_an_empty_gradient_is_not_written_into_the_shared_stand_in():
    x, weight = tensor(normal(0, 5), "float32", True), tensor(normal(5), "float32", True)
    nd.rms_norm(x, weight).backward()
    assert (x.grad.shape, weight.grad.tolist()) == ([0, 5], [0] * 5)
    assert attach._stand_in_gradient("float32").shape == [1]


def test_hooks_see_and_change_the_true_gradients(behaves_as_ordinary_ops):
    def scenario(op, tensors):
        seen = []
        inner = tensors[0] * 2
        inner.register_hook(lambda grad: seen.append(grad.clone()) or grad * 5)
        y, _ = op(inner, *tensors[1:])
        y.retain_grads()
        y.register_hook(lambda grad: seen.append(grad.clone()) or grad * 3)
        loss(y).backward()
        return [*seen, y.grad, *grads_of(tensors)]

    behaves_as_ordinary_ops(scenario)


def test_the_result_may_be_changed_in_place(behaves_as_ordinary_ops):
    behaves_as_ordinary_ops(lambda op, t: loss(op(*t)[0].scale_(3)).backward() or grads_of(t))


def test_a_stack_of_float32_layers(behaves_as_ordinary_ops):
    def scenario(op, tensors):
        x, residual, weight, bias = (t.astype("float32") for t in tensors)
        for _ in range(3):
            x, residual = op(x, residual, weight, bias)
        (x * x + residual).sum().backward()
        return grads_of(tensors)

    behaves_as_ordinary_ops(scenario)


def test_one_tensor_as_two_inputs(behaves_as_ordinary_ops):
    behaves_as_ordinary_ops(lambda op, t: loss(*op(t[0], t[0], t[2], t[2])).backward() or grads_of(t))


def test_a_strided_gradient_is_left_as_it_was(behaves_as_ordinary_ops):
    def scenario(op, tensors):
        incoming = tensor(normal(5, 3), "float64")
        op(*tensors)[0].T.backward(incoming)
        return [incoming, *grads_of(tensors)]

    behaves_as_ordinary_ops(scenario)


@pytest.mark.parametrize("reentrant", [True, False])
def test_recompute(behaves_as_ordinary_ops, reentrant):
    def scenario(op, tensors):
        loss(*recompute(op, *tensors, use_reentrant=reentrant, preserve_rng_state=False)).backward()
        return grads_of(tensors)

    behaves_as_ordinary_ops(scenario)


@pytest.mark.parametrize("in_a_tuple", [False, True])
def test_reentrant_recompute_may_leave_our_result_unused(behaves_as_ordinary_ops, in_a_tuple):
    def scenario(op, tensors):
        y, total = op(*tensors)
        used, unused = total * 2, (y, y * 2) if in_a_tuple else y
        loss(recompute(lambda a, b: a * a, used, unused, use_reentrant=True, preserve_rng_state=False)).backward()
        return grads_of(tensors[:2])

    behaves_as_ordinary_ops(scenario)


@pytest.mark.parametrize("index", range(4))
def test_an_input_may_be_among_no_grad_vars(behaves_as_ordinary_ops, index):
    def scenario(op, tensors):
        inner = [t * 2 for t in tensors]
        total = loss(*op(*inner)) + sum((t * t).sum() for t in tensors)
        return paddle.grad(total, tensors, no_grad_vars=[inner[index]])

    behaves_as_ordinary_ops(lambda op, t: scenario(getattr(op, "direct", op), t))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_no_grad_vars_when_the_normalised_axes_are_merged(dtype):
    x, weight = tensor(normal(2, 3, 5), dtype, True), tensor(normal(15), dtype, True)
    inner = x * x
    outputs = [nd.rms_norm(inner, weight, begin_norm_axis=1), x * 3]
    dx, dweight = paddle.grad(outputs, [x, weight], no_grad_vars=[inner])
    assert (values(dx) == 3).all()
    assert_close(dweight, values(paddle.grad(nd.rms_norm(inner.detach(), weight, begin_norm_axis=1), weight)[0]))


@pytest.mark.parametrize(
    "hooks",
    [
        (lambda t: t.numpy(), paddle.to_tensor),
        (lambda t: (t.numpy(), t.dtype), lambda packed: paddle.to_tensor(*packed)),
        (lambda t: [t.numpy(), t.dtype], lambda packed: paddle.to_tensor(*packed)),
    ],
    ids=["array", "tuple", "list"],
)
def test_saved_tensors_hooks_that_copy(behaves_as_ordinary_ops, hooks):
    def scenario(op, tensors):
        with paddle.autograd.saved_tensors_hooks(*hooks):
            outputs = op(*tensors)
        loss(*outputs).backward()
        return grads_of(tensors)

    behaves_as_ordinary_ops(scenario)


def test_a_pylayer_that_returns_none_for_our_result_raises_as_after_a_reshape_and_does_not_crash():
    class Blocks(paddle.autograd.PyLayer):
        forward = staticmethod(lambda context, blocked, passed: blocked + passed)
        backward = staticmethod(lambda context, grad: (None, grad))

    x, _, weight, other = inputs()
    for result in (nd.rms_norm(x, weight), x.reshape([1, 3, 5])):
        with pytest.raises(RuntimeError, match="Null pointer"):
            Blocks.apply(result, other.expand(result.shape)).sum().backward()


def test_changing_a_saved_tensor_in_place_is_an_error():
    x, _, weight, _ = inputs()
    inner = x * 2
    y = nd.rms_norm(inner, weight)
    inner.scale_(2)
    with pytest.raises((RuntimeError, OSError), match="x, which backward needs, was changed in place"):
        y.sum().backward()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda layer, x: layer.to(dtype="bfloat16"), r"weight, .* was float32 \[5\] .* but is now bfloat16"),
        (lambda layer, x: x.get_tensor().set(np.ones(1, "float32"), paddle.CPUPlace()), r"x, .* now float32 \[1\]"),
        (lambda layer, x: x._clear_data(), "x, which backward needs, was cleared"),
    ],
)
@pytest.mark.parametrize("earlier_steps", [0, 2])
def test_swapping_the_storage_of_a_saved_tensor_is_an_error_that_blames_no_kernel(change, words, earlier_steps):
    layer, x = nd.nn.RMSNorm(5), tensor(normal(3, 5), trainable=True) * 2
    for _ in range(earlier_steps):
        layer(x).backward(tensor(normal(3, 5, seed=1)), retain_graph=True)
    y = layer(x)
    change(layer, x)
    with pytest.raises(OSError, match=words):
        y.backward()
    assert not nd.stats().fallbacks


def test_an_aborted_backward_leaves_nothing_behind(behaves_as_ordinary_ops):
    def scenario(op, tensors):
        y, total = op(*tensors)
        hook = y.register_hook(lambda grad: 1 / 0)
        with pytest.raises(OSError, match="ZeroDivisionError"):
            (loss(y * 1 * 1 * 1 * 1) + total.sum()).backward(retain_graph=True)
        hook.remove()
        return paddle.grad(loss(y), tensors)

    behaves_as_ordinary_ops(scenario)


def test_an_unused_norm_does_not_spoil_the_gradient_of_the_sum():
    x, weight = tensor([[np.inf, 1]], trainable=True), tensor([1, 1], trainable=True)
    nd.add_rms_norm(x, tensor([[1, 1]]), weight)[1].backward()
    assert (x.grad.tolist(), weight.grad) == ([[1, 1]], None)


def test_an_optimizer_leaves_the_weight_of_an_unused_norm_alone():
    layer, x = nd.nn.RMSNorm(2), tensor([[3, 1]], trainable=True)
    used = nd.nn.RMSNorm(2)
    optimizer = paddle.optimizer.AdamW(0.1, parameters=[layer.weight, used.weight], weight_decay=0.5)
    used(nd.add_rms_norm(x, x, layer.weight)[1]).sum().backward()
    optimizer.step()
    assert layer.weight.tolist() == [1, 1] != used.weight.tolist()


@pytest.mark.parametrize("depth", [0, 1, 8])
@pytest.mark.parametrize("deeper", [0, 1], ids=["norm", "sum"])
def test_the_gradients_of_the_norm_and_the_sum_may_arrive_in_either_order(behaves_as_ordinary_ops, deeper, depth):
    def scenario(op, tensors):
        results = list(op(*tensors))
        for _ in range(depth):
            results[deeper] = results[deeper].sin()
        (results[0].square().sum() + results[1].cos().sum()).backward()
        return grads_of(tensors)

    behaves_as_ordinary_ops(scenario)


def test_a_pipeline_stage_may_release_its_input_and_its_result(behaves_as_ordinary_ops):
    def scenario(op, tensors):
        inner = tensors[0] * 2
        y, _ = op(inner, *tensors[1:])
        y._clear_dataptr()
        inner._clear_dataptr()
        paddle.autograd.backward([y], [tensor(normal(3, 5), "float64")])
        return grads_of(tensors)

    behaves_as_ordinary_ops(scenario)


def test_a_second_backward_without_retain_graph_is_an_error():
    y = nd.rms_norm(inputs()[0])
    y.backward()
    with pytest.raises(SystemError, match="retain_graph"):
        y.backward()


def test_paddle_grad_frees_nothing_even_inside_a_backward_that_does(behaves_as_ordinary_ops):
    def scenario(op, tensors):
        total, found = loss(*op(*tensors)), []
        other = tensor([1], trainable=True) * 2
        other.register_hook(lambda grad: found.extend(paddle.grad(total, tensors)))
        (other * 2).backward()
        total.backward()
        return [*found, *grads_of(tensors)]

    behaves_as_ordinary_ops(scenario)


def test_a_pass_that_began_past_our_wrapper_gives_the_gradients(behaves_as_ordinary_ops):
    def scenario(op, tensors):
        total = loss(*op(*tensors))
        for retain_graph in (True, False):
            passes._run_backward([total], [], retain_graph, *engine._DUMP_PATH)
        return grads_of(tensors)

    behaves_as_ordinary_ops(scenario)


def test_a_backward_releases_what_saved_tensors_hooks_packed():
    x, _, weight, _ = inputs()
    activation, memory = watched_activation(x)
    with paddle.autograd.saved_tensors_hooks(lambda t: [t.detach()], lambda packed: packed[0]):
        y = nd.rms_norm(activation, weight)
    del activation
    y.backward(retain_graph=True)
    assert memory() is not None
    y.backward()
    assert memory() is None


def test_no_graph_is_built_under_no_grad():
    with paddle.no_grad():
        assert all(output.stop_gradient for _ in range(2) for output in ours(*inputs()))


def watched_activation(source):
    """A non-leaf tensor, and a reference that dies with its memory."""
    array = normal(3, 5)
    activation = source * 1
    wrap_array(array)._share_underline_tensor_to(activation)
    return activation, weakref.ref(array)


@pytest.mark.parametrize("ending", ["backward", "dropped"])
def test_the_saved_input_is_released_without_the_garbage_collector(ending):
    x, _, weight, _ = inputs()
    activation, memory = watched_activation(x)
    gc.disable()
    try:
        y = nd.rms_norm(activation, weight)
        del activation
        assert memory() is not None
        if ending == "backward":
            y.backward()
        else:
            del y
        assert memory() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("penalised", [False, True])
@pytest.mark.parametrize("frozen", [(), ("weight",)], ids=str)
def test_a_graph_of_the_gradient_is_released_with_its_tensors(frozen, penalised):
    x, _, weight, _ = inputs(frozen)
    activation, memory = watched_activation(x)
    (grad,) = paddle.grad(loss(nd.rms_norm(activation, weight)), x, create_graph=True)
    if penalised:
        loss(grad).backward(retain_graph=True)
    del activation, grad
    gc.collect()
    assert memory() is None


def test_a_graph_of_the_gradient_is_released_when_its_backward_raises():
    x, _, weight, _ = inputs()
    activation, memory = watched_activation(x)
    inner = weight * 1
    for it in (activation, inner):
        it.register_hook(lambda grad: 1 / 0)
    with pytest.raises(OSError, match="ZeroDivisionError"):
        paddle.grad(loss(nd.rms_norm(activation, inner)), [x, weight], create_graph=True)
    paddle.grad(x * 2, x)  # Paddle itself holds the graph of a failed call until the next.
    del activation, inner, it
    gc.collect()
    assert memory() is None


def test_a_nested_backward_takes_no_gradient_away_under_create_graph(behaves_as_ordinary_ops):
    def nested(grad):
        with paddle.enable_grad():
            (tensor([1], trainable=True) * 2).backward()

    def scenario(op, tensors):
        inner = [t * 1 for t in tensors]
        for t in inner:
            t.register_hook(nested)
        return paddle.grad(loss(*op(*inner)), tensors, create_graph=True)

    behaves_as_ordinary_ops(scenario)


def test_saved_tensors_hooks_with_a_table_of_their_own_keep_nothing_beyond_it():
    x, _, weight, _ = inputs()
    activation, memory = watched_activation(x)
    table = []
    with paddle.autograd.saved_tensors_hooks(
        lambda t, to=table: to.append(t.detach()) or len(to) - 1, table.__getitem__
    ):
        y = nd.rms_norm(activation, weight)
    y.backward()
    del activation, table, y
    gc.collect()
    assert memory() is None


def test_an_input_that_lives_on_keeps_no_graph_alive():
    x, _, weight, _ = inputs()
    lasting = weight + 1
    activation, memory = watched_activation(x)
    nd.rms_norm(activation * activation, lasting)
    del activation
    assert memory() is None


def test_a_fused_residual_keeps_neither_addend():
    x, residual, weight, _ = inputs()
    activation, memory = watched_activation(x)
    outputs = nd.add_rms_norm(activation, residual, weight)
    del activation
    assert memory() is None
    assert not outputs[0].stop_gradient


@pytest.mark.parametrize("reentrant", [True, False])
def test_nothing_is_kept_under_recompute(reentrant):
    x, _, weight, _ = inputs()
    memories = []

    def block(source):
        activation, memory = watched_activation(source)
        memories.append(memory)
        return nd.rms_norm(activation, weight)

    y = recompute(block, x, use_reentrant=reentrant, preserve_rng_state=False)
    assert memories[0]() is None
    y.backward()
    assert np.isfinite(values(weight.grad)).all()


def test_this_release_passes_the_self_test():
    assert attach.self_test()


def test_a_release_that_fails_the_self_test_trains_through_paddles_autograd(behaves_as_ordinary_ops, monkeypatch):
    monkeypatch.setattr(attach, "_passed", False)
    with pytest.warns(nd.DispatchWarning, match="self-test"):
        behaves_as_ordinary_ops(lambda op, t: loss(*op(*t)).backward() or grads_of(t))
    assert nd.stats().calls == {("rms_norm", "composed"): 2}
    assert not nd.stats().backward_calls
